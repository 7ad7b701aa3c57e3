"""Ways to put a command under strain, and to see what it left."""

import json
import resource
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from hcompile import InputError


@contextmanager
def limited(kind, amount):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (amount, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def full_disk(room=2000):
    """Writing past `room` bytes in any file fails."""
    return limited(resource.RLIMIT_FSIZE, room)


@contextmanager
def refused_cheaply(message):
    """An input error within 400 MB and five seconds of processor time."""
    start = time.process_time()
    cap = psutil.Process().memory_info().vms + (400 << 20)
    with pytest.raises(InputError, match=message), limited(resource.RLIMIT_AS, cap):
        yield
    assert time.process_time() - start < 5


def refusal(outcome):
    """The one line that a command printed before it exited with 2."""
    status, output, complaint = outcome
    assert (status, output) == (2, ""), outcome
    assert complaint.startswith("hcompile: ") and complaint.count("\n") == 1, complaint
    return complaint


def contents(folder):
    """Every file and folder, hidden ones too."""
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@contextmanager
def edited_json(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


@contextmanager
def python(script, *arguments, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, *map(str, arguments)], **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()
