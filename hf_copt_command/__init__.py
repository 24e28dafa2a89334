"""The `hf-copt` entry point. It is outside `hf_copt`, whose import takes seconds, so that Ctrl-C is clean then too."""

import sys


def main() -> int:
    try:
        from hf_copt.cli.main import main as run

        return run()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
