"""Finds images, and reads them."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from PIL import Image

from hcompile.data.paths import first_existing, list_files
from hcompile.errors import InputError, reading
from hcompile.runtime.preprocess import EXIF_ORIENTATION, FAULTS, FORMATS, UNSUPPORTED, read_image, stored_image
from hcompile.runtime.preprocess import Size as Size
from hcompile.terminal import complain

SUFFIXES = set(" ".join(FORMATS.values()).split())

_complain_once = cache(complain)


def list_images(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder of images")
    files = list_files(folder)
    found, unread = images_among(files), [name for name in files if UNSUPPORTED.search(name)]
    examples = ", ".join(sorted({Path(name).suffix.lower(): name for name in unread}.values()))
    note = f"{len(unread)} in an unsupported format, such as {examples}; convert them to JPEG or PNG"
    if not found:
        raise InputError(f"{folder} holds no images" + (f" but {note}" if unread else ""))
    if unread:
        complain(f"not every image in {folder} is read: it has {note}")
    for name in files:
        if not Path(name).suffix and not first_existing([folder / name]):
            complain(f"the link {folder / name} leads nowhere, so no images are read from it")
    return found


def images_among(names: Iterable[str]) -> list[str]:
    return [name for name in names if Path(name).suffix.lower() in SUFFIXES]


def image_size(path: Path) -> Size:
    """As `open_image` gives it; for a JPEG, from the header alone."""
    with reading(f"the image {path}", *FAULTS), stored_image(path) as image:
        if image.format == "TIFF":
            image.load()  # which turns it upright and drops the tag
        turned = image.getexif().get(EXIF_ORIENTATION) in (5, 6, 7, 8)
        return (image.height, image.width) if turned else image.size


def open_image(path: Path, labelled_size: Size | None = None) -> Image.Image:
    with reading(f"the image {path}", *FAULTS):
        return read_image(path, _complain_once, labelled_size)
