"""Keeps finished batches on disk, so that an interrupted run resumes."""

import shutil
from pathlib import Path

import msgspec

from hcompile.outputs import replacing_file
from hcompile.verify.comparison import Observation

FORMAT_VERSION = 3


class Batch(msgspec.Struct):
    hashes: list[str]  # of each image's features, or of its file
    observations: list[dict[str, Observation]]
    out_of_range: list[str]


class BatchCheckpoint:
    """`key` stands for all that a result depends on, bar the images, whose hashes each batch carries."""

    def __init__(self, output: Path | None, key: str) -> None:
        self.folder = output and _folder(output) / f"{FORMAT_VERSION}-{key}"

    def read(self, number: int, hashes: list[str]) -> Batch | None:
        if self.folder is None:
            return None
        try:
            batch = msgspec.msgpack.decode((self.folder / str(number)).read_bytes(), type=Batch)
        except (FileNotFoundError, msgspec.MsgspecError):
            return None
        return batch if batch.hashes == hashes else None

    def write(self, number: int, batch: Batch) -> None:
        if self.folder is not None:
            self.folder.mkdir(parents=True, exist_ok=True)
            with replacing_file(self.folder / str(number)) as draft:
                draft.write_bytes(msgspec.msgpack.encode(batch))


def forget(output: Path) -> None:
    shutil.rmtree(_folder(output), ignore_errors=True)


def _folder(output: Path) -> Path:
    return output.resolve().with_name(f".{output.resolve().name}.hcompile-progress")
