"""The parser, and the commands that are too short for a module."""

import argparse
import os
import stat
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from dnnjit.bench import command
from dnnjit.bench.errors import UsageError
from dnnjit.bench.peers.onednn_loader import RuntimeTooOld
from dnnjit.bench.reports.records import printable
from dnnjit.bench.reports.terminal import print_machine
from dnnjit.cli import export, run
from dnnjit.core.errors import Error
from dnnjit.frontends.limits import describe, measure_limits
from dnnjit.jit import disk

USAGE_ERROR, INTERRUPTED, PIPE_CLOSED = 2, 130, 141


def _cache(clear: bool) -> None:
    if (folder := disk.folder()) is None:
        print("The disk cache is off.")
        return
    sizes = []
    for path in disk.entries(folder):
        with suppress(FileNotFoundError):  # another process has replaced or swept it
            if stat.S_ISREG((status := path.lstat()).st_mode):
                if clear:
                    path.unlink()
                sizes.append(status.st_size)
    print(printable(f"folder: {folder}"))
    print(f"{'removed' if clear else 'kernels'}: {len(sizes)}")
    print(f"size: {sum(sizes) / 2**20:.2f} MiB" + ("" if clear else f" of {disk.MAX_BYTES >> 20} MiB"))


def _dispatch(arguments: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="dnnjit", description="Deep-learning primitives, compiled at run time.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the CPU and measure its limits")
    command.add_options(commands.add_parser("bench", help="check and time benchdnn problems", allow_abbrev=False))
    cache = commands.add_parser("cache", help="show or clear the disk cache of compiled kernels")
    cache.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    export.add_options(commands.add_parser("export", help="write a model as an object file and a C header"))
    run.add_options(commands.add_parser("run", help="run an ONNX model"))
    options, words = parser.parse_known_args(arguments)
    if options.command == "bench":
        return command.run(options, words)
    if words:
        raise UsageError(f"{options.command} does not take '{words[0]}'")
    if options.command == "export":
        export.run(options)
    elif options.command == "run":
        run.run(options)
    elif options.command == "cache":
        _cache(clear=options.action == "clear")
    else:
        print_machine(describe(), measure_limits())
    return 0


def guarded(program: Callable[[], int], may_restart: bool = True) -> int:
    """Runs a program, and turns what its user can mend into a message and an exit status.

    Importing dnnjit loads NumPy and with it the system's C++ runtime, which may be too old for oneDNN. A loaded
    library cannot be replaced, so the process then starts again with the newer one preloaded.
    """
    try:
        return program()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (UsageError, Error, OSError) as error:
        if isinstance(error, RuntimeTooOld) and may_restart:
            preload = f"{error.runtime} {os.environ.get('LD_PRELOAD', '')}".strip()
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"LD_PRELOAD": preload})
        print(printable(f"dnnjit: {error}"), file=sys.stderr)
        return USAGE_ERROR
    except KeyboardInterrupt:
        return INTERRUPTED


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command line, or `arguments` in its place, and returns the exit status."""
    return guarded(lambda: _dispatch(arguments), may_restart=arguments is None)
