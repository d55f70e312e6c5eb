"""`python -m dnnjit`."""

import sys

from dnnjit.cli import main

if __name__ == "__main__":
    sys.exit(main())
