"""Gives this environment an OpenCL driver that can build for this CPU, unless it has one.

PoCL's wheel is the quickest to install, but its LLVM refuses the CPUs that are newer than itself. conda-forge's PoCL
is recent. Where neither is to be had, the environment is left without PoCL, and the tests that need a driver skip.
"""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

WHEEL = "pocl-binary-distribution"
PREFIX = Path(sys.prefix) / "pocl"
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
BUILD = (
    "import pyopencl as cl; cl.Program(cl.create_some_context(False), 'kernel void f(global int *a) {*a = 1;}').build()"
)


def can_build() -> bool:
    """In a new process, since the drivers are listed once."""
    return subprocess.run([sys.executable, "-c", BUILD], capture_output=True).returncode == 0


def install_wheel() -> bool:
    subprocess.run([*PIP, "install", "--only-binary", ":all:", WHEEL], check=False)
    if not (works := can_build()):
        subprocess.run([*PIP, "uninstall", "--yes", WHEEL], check=False)
    return works


def install_from_conda_forge() -> bool:
    """pyopencl's wheel also looks for drivers among its own libraries, so the new one is listed there."""
    tool = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if tool and (pyopencl := find_spec("pyopencl")) and pyopencl.origin:
        options = ["--yes", "--quiet", "--prefix", str(PREFIX), "--override-channels", "--channel", "conda-forge"]
        subprocess.run([tool, "create", *options, "pocl>=7"], check=False)
        (libraries := Path(pyopencl.origin).parent / ".libs").mkdir(exist_ok=True)
        for driver in PREFIX.glob("etc/OpenCL/vendors/*.icd"):
            shutil.copy(driver, libraries)
    return can_build()


if __name__ == "__main__" and not (can_build() or install_wheel() or install_from_conda_forge()):
    print("No OpenCL driver can build for this machine, so its tests are skipped. Install PoCL 7, or micromamba.")
