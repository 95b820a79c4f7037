"""The exceptions for bad arguments."""


class ArgumentError(ValueError, RuntimeError):
    """A bad argument. torch raises RuntimeError from functions and ValueError from modules: this is both."""


class UnsupportedError(ArgumentError, NotImplementedError):
    """A bad argument for which torch's function raises NotImplementedError."""
