"""The errors that the command line reports as one message, without a traceback."""

import difflib
import importlib.util
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from hcompile.terminal import complain

# The options that came from a configuration file. It serves many commands and targets, so they need not all apply.
CONFIGURED: ContextVar[Collection[str]] = ContextVar("configured", default=())
MOST_NAMED = 100


class HcompileError(Exception):
    exit_status = 1


class InputError(HcompileError):
    """A file, an array or an option that cannot be used."""

    exit_status = 2


class RangeError(InputError):
    """Features far outside the range that a head was compiled for."""


class SetupError(InputError):
    """A backbone or a shape that does not fit, so that there is no use in going on to the next image."""


class SkippedImagesError(InputError):
    """Some images could not be used. The work on the others is done, and `result` is what the call would return."""

    def __init__(self, done: str, faults: list[str], result: Any) -> None:
        more = f"; and {len(faults) - MOST_NAMED} more" if len(faults) > MOST_NAMED else ""
        super().__init__(f"{done}, but left out {len(faults)}: {'; '.join(faults[:MOST_NAMED])}{more}")
        self.faults, self.result = faults, result


class MismatchError(HcompileError):
    """A verification that fails before anything can be compared."""


class TargetError(HcompileError):
    """A target's own runtime failed."""


@contextmanager
def reading(what: object, *faults: type[Exception]) -> Iterator[None]:
    """Turn a parser's or the file system's complaint into an error that names `what`."""
    complaints: tuple[type[Exception], ...] = (ValueError, EOFError, *faults)
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {what}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"cannot read {what}: byte {error.start} is not UTF-8 text; save it as UTF-8") from error
    except RecursionError as error:
        raise InputError(f"cannot read {what}: it is nested too deeply") from error
    except MemoryError as error:
        raise InputError(f"cannot read {what}: it does not fit in memory") from error
    except complaints as error:
        raise InputError(f"cannot read {what}: {' '.join(str(error).split())}") from error


@contextmanager
def writing(what: object) -> Iterator[None]:
    """A full disk's complaint names no file, so say which result was lost."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {what}: {error}") from error


@contextmanager
def prefixed(what: object) -> Iterator[None]:
    """Say which file or data an input error is about."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{what}: {error}") from error


@contextmanager
def blaming(kind: type[HcompileError], what: str) -> Iterator[None]:
    """For a call into a library whose errors share no base class."""
    try:
        yield
    except HcompileError:
        raise
    except Exception as error:
        raise kind(f"{what}: {' '.join(str(error).split()) or type(error).__name__}") from error


def refuse_unused(option: str, reason: str) -> None:
    """For an option that would change nothing. One from the configuration file gets only a note."""
    flag = option.replace("_", "-")
    if option not in CONFIGURED.get():
        raise InputError(f"--{flag} would not be used: {reason}; leave it out")
    complain(f"the configuration file's {flag} is not used here: {reason}")


def check_version(what: object, found: object, version: int) -> None:
    if found != version:
        raise InputError(f"{what} has format version {found}; this hcompile reads {version}")


def require(purpose: str, *libraries: str) -> None:
    """Name the optional libraries that are missing."""
    if missing := [name for name in libraries if not importlib.util.find_spec(name)]:
        raise InputError(f"{purpose} needs {' and '.join(missing)}: pip install {' '.join(missing)}")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    return "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(word, sorted(known), 1))
