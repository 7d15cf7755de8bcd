"""`python -m cutlass_numba` is the `cutlass-numba` command."""

import sys

from cutlass_numba.cli import main

if __name__ == "__main__":
    sys.exit(main())
