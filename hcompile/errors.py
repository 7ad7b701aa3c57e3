"""The errors that the command line reports as one message, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class HcompileError(Exception):
    exit_status = 1


class InputError(HcompileError):
    """A file, an array or an option that cannot be used."""

    exit_status = 2


class RangeError(InputError):
    """Features far outside the range that a head was compiled for."""


class MismatchError(HcompileError):
    """A verification that fails before anything can be compared."""


class TargetError(HcompileError):
    """A target's own runtime failed."""


@contextmanager
def reading(what: object, *faults: type[Exception]) -> Iterator[None]:
    """Turn a parser's or the file system's complaint into an error that names `what`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {what}: {error.strerror or error}") from error
    except (ValueError, EOFError, RecursionError, *faults) as error:
        raise InputError(f"cannot read {what}: {error}") from error


@contextmanager
def prefixed(what: object) -> Iterator[None]:
    """Say which file or data an input error is about."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{what}: {error}") from error
