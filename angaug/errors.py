"""Errors that the command line reports as a message, with no traceback."""

import importlib
import sys
from collections.abc import Callable
from typing import Any


class InputError(ValueError):
    """A setting or a file is wrong. The message names it."""


class TrainingError(RuntimeError):
    """A run cannot go on. The message says why, and what was kept."""


class BackendUnavailable(RuntimeError):
    """A back end cannot run here. The message says why, and what would mend it."""


def exit_status(command: Callable[[], object]) -> int:
    try:
        command()
    except (InputError, TrainingError, BackendUnavailable, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        if not ("MemoryError" in type(error).__name__ or "can't allocate memory" in str(error)):
            raise
        print("error: out of memory; lower --batch-size, or raise --accumulate", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interruption:
        print("stopped", *interruption.args, file=sys.stderr)
        return 130
    return 0


def require(module: str, extra: str, purpose: str) -> Any:
    """Imports a module that the base install leaves out."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f'{purpose} needs {module}: pip install "angaug[{extra}]"') from None
