"""Text, JSON and arrays to and from files."""

import hashlib
import io
import json
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from hcompile.errors import InputError, check_version, reading

T = TypeVar("T")
StrPath = str | PathLike[str]

MAX_JSON_BYTES = 256 << 20
MAX_TEXT_BYTES = 1 << 20


def read_text(path: Path, most_bytes: int = MAX_TEXT_BYTES) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark."""
    with reading(path):
        if path.stat().st_size > most_bytes:
            raise ValueError(f"it is larger than {most_bytes >> 20} MiB")
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))


def read_json(path: Path, most_bytes: int = MAX_JSON_BYTES, **options: Any) -> Any:
    with reading(path):
        return json.loads(read_text(path, most_bytes), **options)


def read_versioned(path: Path, kind: type[T], version: int) -> T:
    """An earlier version lacks only fields whose defaults say what it meant, so it is read as the present one."""
    fields = read_json(path)
    found = fields.get("format_version") if isinstance(fields, dict) else None
    if found in range(1, version):
        fields["format_version"] = found = version
    check_version(path, found, version)
    with reading(path, msgspec.ValidationError):
        return msgspec.convert(fields, kind)


def write_json(path: Path, value: object) -> None:
    try:
        content = msgspec.json.encode(value)
    except UnicodeEncodeError as error:
        raise InputError(f"the name {error.object} is not valid Unicode; rename it") from error
    path.write_bytes(msgspec.json.format(content, indent=1) + b"\n")


def write_array(path: Path, array: np.ndarray) -> None:
    """Through memory, since np.save says nothing when the disk fills within the file's last block."""
    np.save(content := io.BytesIO(), array)
    path.write_bytes(content.getbuffer())


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with reading(path), path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
