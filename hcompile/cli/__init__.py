"""The command line: a thin layer over the Python API."""

import contextvars
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from hcompile.cli.commands import SUMMARIES
from hcompile.cli.config import with_configured
from hcompile.cli.options import get_command, make_parser
from hcompile.errors import CONFIGURED, HcompileError, InputError, did_you_mean
from hcompile.terminal import complain


def run(arguments: Sequence[str]) -> int:
    named = bool(arguments) and arguments[0] in SUMMARIES
    command = arguments[0] if named else "compile"
    try:
        if arguments and not named and arguments[0].isalpha() and not Path(arguments[0]).exists():
            raise InputError(f"{arguments[0]} is neither a command nor a file{did_you_mean(arguments[0], SUMMARIES)}")
        typed = vars(make_parser(command).parse_intermixed_args(arguments[named:]))
        options = with_configured(command, typed)
        context = contextvars.copy_context()
        context.run(CONFIGURED.set, {name for name in options if typed.get(name, []) == []})
        return context.run(get_command(command).run, **options)
    except HcompileError as error:
        complain(error)
        return error.exit_status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the last flush fails too
        return 128 + signal.SIGPIPE
    except OSError as error:
        complain(error)
        return 2
    except MemoryError:
        complain("out of memory; try a smaller grid or fewer images")
        return 2
    except KeyboardInterrupt:
        complain("interrupted")
        return 128 + signal.SIGINT


def main() -> NoReturn:
    for stop in signal.Signals:
        if stop.name in ("SIGTERM", "SIGHUP") and signal.getsignal(stop) == signal.SIG_DFL:  # nohup ignores one
            signal.signal(stop, signal.default_int_handler)  # so that drafts are removed
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a class name need not fit the terminal's encoding
    logging.getLogger("torch.utils.cpp_extension").disabled = True  # it would log that CUDA is missing
    sys.exit(run(sys.argv[1:]))
