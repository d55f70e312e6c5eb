"""Seeded fuzzers. `PYTHONPATH=tests python -m fuzzing --help` runs them, and `test_fuzzing.py` a sample of each."""
