"""Errors that the command line reports as a message, with no traceback."""

import importlib
from typing import Any


class InputError(ValueError):
    """A setting or a file is wrong. The message names it."""


class TrainingError(RuntimeError):
    """A run cannot go on. The message says why, and what was kept."""


def require(module: str, extra: str, purpose: str) -> Any:
    """Imports a module that the base install leaves out."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f'{purpose} needs {module}: pip install -e ".[{extra}]"') from None
