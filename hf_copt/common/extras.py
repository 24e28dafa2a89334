"""Import the packages of the `eval` extra when they are first needed."""

import importlib
from typing import Any


def require(module: str, purpose: str) -> Any:
    """The imported `module`, or an error that says what needs it and how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f'{purpose} needs the `eval` extra ({error}). In hf-copt\'s source folder, run: pip install ".[eval]"'
        ) from error
