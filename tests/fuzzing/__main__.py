"""Runs fuzzers in child processes, and prints one example of each kind of fault."""

import argparse
import sys

from fuzzing.runner import DEPTHS, FUZZERS, fuzz, serve

parser = argparse.ArgumentParser(prog="python -m fuzzing", description=__doc__)
parser.add_argument("fuzzers", nargs="*", default=list(FUZZERS), help=", ".join(FUZZERS))
parser.add_argument("--count", type=int, default=1000, help="examples for each fuzzer")
parser.add_argument("--first", type=int, default=0, help="an example depends on nothing but its number")
parser.add_argument("--depth", choices=DEPTHS, default="plan", help="how far an accepted call goes")
parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
options = parser.parse_args()
numbers = range(options.first, options.first + options.count)
if options.child:
    serve(*options.fuzzers, numbers, options.depth)
else:
    failed = False
    for name in options.fuzzers:
        report = fuzz(name, numbers, options.depth)
        print(report, flush=True)
        failed = failed or bool(report.faults)
    sys.exit(failed)
