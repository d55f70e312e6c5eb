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

from support import bochs, emulators  # noqa: E402

PACKAGES = {"qemu-aarch64": "qemu-user", "ld.lld": "lld", "s390x-linux-gnu-ld.bfd": "binutils-s390x-linux-gnu"}
BOCHS = "bochscpu-python==0.4.0"  # `support.bochs` reaches into it


def unpack(packages: set[str], *apt_options: str) -> None:
    """Into the checkout, which needs no root."""
    subprocess.run(["apt-get", *apt_options, "download", "-qq", *packages], cwd=emulators.TOOLS, check=False)
    for package in emulators.TOOLS.glob("*.deb"):
        subprocess.run(["dpkg", "--extract", package, emulators.TOOLS], check=True)
        package.unlink()


def unpack_newer_qemu() -> None:
    """From Debian's backports, with package lists of our own."""
    release, folder = platform.freedesktop_os_release(), emulators.TOOLS / "apt"
    if release["ID"] == "debian":
        (folder / "lists" / "partial").mkdir(parents=True, exist_ok=True)
        source = f"deb http://deb.debian.org/debian {release.get('VERSION_CODENAME')}-backports main\n"
        (folder / "sources.list").write_text(source)
        places = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "none", "State::Lists": "lists", "Cache": ""}
        options = [f"-oDir::{key}={folder / name}" for key, name in places.items()]
        subprocess.run(["apt-get", *options, "update", "-qq"], check=False)
        unpack({"qemu-user"}, *options)


def install() -> None:
    if bochs.missing() == "bochscpu-python":
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", BOCHS], check=False)
    if not emulators.tool("apt-get"):
        return
    emulators.TOOLS.mkdir(exist_ok=True)
    if wanted := {package for program, package in PACKAGES.items() if not emulators.tool(program)}:
        command = ["apt-get", "install", "--simulate", "--no-install-recommends", *wanted]
        simulated = subprocess.run(command, capture_output=True, text=True).stdout
        unpack(wanted | set(re.findall(r"^Inst (\S+)", simulated, re.MULTILINE)))
    if emulators.missing("rvv_128"):
        unpack_newer_qemu()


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
