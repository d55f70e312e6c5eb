"""Python code in a process of its own, for what is read once or could end the process."""

import os
import subprocess
import sys
import textwrap

HANG_SECONDS = 120
PRELUDE = "import os, sys\nimport numpy as np\nimport dnnjit as dj\n"


def run_python(code, **variables):
    """What `code` prints. It must succeed in silence. A variable of None is unset."""
    environment = {name: str(value) for name, value in (os.environ | variables).items() if value is not None}
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=HANG_SECONDS)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.strip()
