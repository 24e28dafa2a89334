"""`python -m hf_copt`, which is how `accelerate launch -m` starts the command."""

import sys

from hf_copt.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
