"""Errors that the command line reports as a message, with no traceback."""


class InputError(ValueError):
    """A setting or a file is wrong. The message names it."""


class TrainingError(RuntimeError):
    """A run cannot go on. The message says why, and what was kept."""
