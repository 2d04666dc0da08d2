"""The two kinds of failure that reach users as a message rather than a traceback."""


class InputError(ValueError):
    """A flag, file or setting is wrong. The message says what, where and what to do. Exit status 2."""


class RunError(RuntimeError):
    """The input was acceptable, but the run or the check failed. Exit status 1."""
