"""Outcomes as terminal text, perf-template lines, CSV, JSON and plots."""
