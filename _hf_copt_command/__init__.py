"""The private entry point of `hf-copt`.

Importing `hf_copt` loads torch, which takes seconds. This module is outside that package, so that it can have the
command line read first: help and a mistyped flag are answered at once, and Ctrl-C is clean from the start.
"""

import importlib
import sys

# While this is true, `hf_copt/__init__.py` leaves out the engine.
reading_flags = False


def main() -> int:
    global reading_flags
    try:
        reading_flags = True
        try:
            from hf_copt.cli.main import parse, run

            args = parse(sys.argv[1:])
        finally:
            reading_flags = False
        importlib.reload(sys.modules["hf_copt"])
        return run(args)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
