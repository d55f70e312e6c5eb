"""Runs each level's code in an emulator, against the float64 oracles. It first fetches the tools that are missing.

Every level gets the benchdnn problems of `tests/support/sample.py`. With `--each N`, it also gets N cases of every test
of the suite that runs at each level.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support import bochs, emulators  # noqa: E402

PACKAGES = {"qemu-aarch64": "qemu-user", "ld.lld": "lld", "s390x-linux-gnu-ld.bfd": "binutils-s390x-linux-gnu"}
BOCHS = "bochscpu-python==0.4.0"  # `support.bochs` reaches into it


def install() -> None:
    """Debian's packages are unpacked in the checkout, which needs no root."""
    if bochs.missing() == "bochscpu-python":
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", BOCHS], check=False)
    wanted = [package for program, package in PACKAGES.items() if not emulators.tool(program)]
    if not wanted or not emulators.tool("apt-get"):
        return
    command = ["apt-get", "install", "--simulate", "--no-install-recommends", *wanted]
    lacking = re.findall(r"^Inst (\S+)", subprocess.run(command, capture_output=True, text=True).stdout, re.MULTILINE)
    emulators.TOOLS.mkdir(exist_ok=True)
    subprocess.run(["apt-get", "download", "--quiet", *{*wanted, *lacking}], cwd=emulators.TOOLS, check=False)
    for package in emulators.TOOLS.glob("*.deb"):
        subprocess.run(["dpkg", "--extract", package, emulators.TOOLS], check=True)
        package.unlink()


def run(level: str, each: int) -> str:
    if lacking := emulators.missing(level):
        return f"not run: it needs {lacking}"
    failed = subprocess.run([sys.executable, "-m", "support.sample", level, "long"], cwd=emulators.TESTS).returncode
    if each:
        command = [sys.executable, "-m", "pytest", "-q", f"--emulate={level}", f"--each={each}"]
        failed |= subprocess.run(command, cwd=ROOT).returncode
    return "FAILED" if failed else "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("levels", nargs="*", metavar="LEVEL", help=f"default: {', '.join(emulators.CPUS)}")
    parser.add_argument("--each", type=int, default=0, metavar="N")
    options = parser.parse_args()
    if unknown := set(options.levels) - set(emulators.CPUS):
        parser.error(f"there is no level {min(unknown)}")
    install()
    outcomes = []
    for level in options.levels or emulators.CPUS:
        outcomes.append(run(level, options.each))
        print(f"{level:12} {outcomes[-1]}", flush=True)
    return int(set(outcomes) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
