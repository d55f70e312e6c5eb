"""Runs each level's code in an emulator, against the float64 oracles. It first fetches the tools that are missing.

Every level gets the benchdnn problems of `tests/support/sample.py`. With `--each N`, it also gets N cases of every test
of the suite that runs at each level.
"""

import argparse
import platform
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support import emulators  # noqa: E402

PACKAGES = {"qemu-": "qemu-user", "ld.lld": "lld", "s390x-linux-gnu-ld.bfd": "binutils-s390x-linux-gnu"}
BOCHS = "bochscpu-python==0.4.0"  # `support.bochs` reaches into it


def unpack(packages: set[str], *apt_options: str) -> None:
    """Into the checkout, which needs no root."""
    subprocess.run(["apt-get", *apt_options, "download", "-qq", *packages], cwd=emulators.TOOLS, check=False)
    for package in emulators.TOOLS.glob("*.deb"):
        subprocess.run(["dpkg", "--extract", package, emulators.TOOLS], check=True)
        package.unlink()


def package_lists(name: str, source: str = "") -> list[str]:
    """apt's options for fresh lists of our own, from the system's sources or another. A container often has none."""
    folder = emulators.TOOLS / "apt" / name
    (folder / "lists" / "partial").mkdir(parents=True, exist_ok=True)
    places = {"State::Lists": "lists", "Cache": ""}
    if source:
        (folder / "sources.list").write_text(f"{source}\n")
        places |= {"Etc::SourceList": "sources.list", "Etc::SourceParts": "none"}
    options = [f"-oDir::{key}={folder / place}" for key, place in places.items()]
    subprocess.run(["apt-get", *options, "update", "-qq"], check=False)
    return options


def install(levels: list[str]) -> None:
    lacking = " ".join(map(emulators.missing, levels))
    if "bochscpu-python" in lacking:
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", BOCHS], check=False)
    if not emulators.tool("apt-get"):
        return
    lacking = " ".join(map(emulators.missing, levels))
    if wanted := {package for program, package in PACKAGES.items() if program in lacking}:
        options = package_lists("system")
        command = ["apt-get", *options, "install", "--simulate", "--no-install-recommends", *wanted]
        simulated = subprocess.run(command, capture_output=True, text=True).stdout
        unpack(wanted | set(re.findall(r"^Inst (\S+)", simulated, re.MULTILINE)), *options)
    release = platform.freedesktop_os_release()
    if release["ID"] == "debian" and any("qemu 8" in emulators.missing(level) for level in levels):
        source = f"deb http://deb.debian.org/debian {release.get('VERSION_CODENAME')}-backports main"
        unpack({"qemu-user"}, *package_lists("backports", source))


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
    parser.add_argument("--install", action="store_true", help="fetch the tools, and run nothing")
    options = parser.parse_args()
    if unknown := set(options.levels) - set(emulators.CPUS):
        parser.error(f"there is no level {min(unknown)}")
    install(levels := options.levels or list(emulators.CPUS))
    if options.install:
        return int(any(map(emulators.missing, levels)))
    outcomes = []
    for level in levels:
        outcomes.append(run(level, options.each))
        print(f"{level:12} {outcomes[-1]}", flush=True)
    return int(set(outcomes) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
