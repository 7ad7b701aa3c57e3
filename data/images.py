"""Reading images, letterboxing them, and drawing boxes on them."""

import colorsys
import os
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from hcompile.errors import InputError, reading
from hcompile.outputs import LISTING
from hcompile.runtime.decode import placement

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"}
# Pillow goes by content, not by suffix, and hands some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
EXIF_ORIENTATION = 0x0112

Size = tuple[int, int]  # width, height


def list_images(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder of images")
    found = []
    for root, folders, names in os.walk(folder):
        # Pictures that `run` drew into a folder within this one are no input.
        folders[:] = [name for name in folders if name[0] != "." and not Path(root, name, LISTING).exists()]
        within = Path(root).relative_to(folder)
        found += [(within / n).as_posix() for n in names if n[0] != "." and Path(n).suffix.lower() in SUFFIXES]
    if not found:
        raise InputError(f"{folder} holds no images")
    return sorted(found)


def same_shape(a: Size, b: Size) -> bool:
    """Whether one could be the other, resized."""
    return abs(a[0] * b[1] - a[1] * b[0]) <= 1.5 * max(*a, *b) + 0.005 * a[0] * b[1]


@contextmanager
def _stored_image(path: Path) -> Iterator[Image.Image]:
    faults = (Image.DecompressionBombError, SyntaxError, struct.error)
    with reading(f"the image {path}", *faults), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of odd EXIF tags, palettes with alpha and large sizes: none is a fault
        with Image.open(path, formats=FORMATS) as image:
            yield image


def image_size(path: Path) -> Size:
    """As `open_image` gives it; for a JPEG, from the header alone."""
    with _stored_image(path) as image:
        if image.format == "TIFF":
            image.load()  # which turns it upright and drops the tag
        turned = image.getexif().get(EXIF_ORIENTATION) in (5, 6, 7, 8)
        return (image.height, image.width) if turned else image.size


def open_image(path: Path, labelled_size: Size | None = None) -> Image.Image:
    """Upright and in RGB, unless its labels were evidently drawn on it as it is stored."""
    with _stored_image(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if labelled_size and not same_shape(image.size, labelled_size):
            if not same_shape(stored.size, labelled_size):
                width, height = labelled_size
                raise InputError(f"{path} is {image.width} x {image.height}, but is labelled as {width} x {height}")
            image = stored
        if image.mode[0] in "IF":  # converting would clip these at 255
            values = np.asarray(image)
            if image.mode == "F" or values.min() < 0 or values.max() > 65535:
                raise InputError(f"{path} has 32-bit pixels, whose white is unknown; save it with 8 or 16 bits")
            image = Image.fromarray((values >> 8).astype(np.uint8))
        return image.convert("RGB")


def letterboxed(image: Image.Image, frame: Size, letterbox: str) -> np.ndarray:
    """[3, H, W], from 0 to 1."""
    scale, left, top = placement(*image.size, frame, letterbox)
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    canvas = Image.new("RGB", frame)
    canvas.paste(image.resize(size, Image.Resampling.BILINEAR), (round(left), round(top)))
    return np.asarray(canvas).transpose(2, 0, 1).astype(np.float32, order="C") / 255


def class_colour(index: int) -> str:
    return "#" + "".join(f"{round(255 * part):02x}" for part in colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.7, 1))


def draw_boxes(image: Image.Image, detections: np.ndarray, class_names: Sequence[str]) -> None:
    pen, weight = ImageDraw.Draw(image), max(2, max(image.size) // 320)
    font = ImageFont.load_default(6 * weight)
    for *corners, score, index in detections[::-1].tolist():
        colour, label = class_colour(int(index)), f"{' '.join(class_names[int(index)].split())} {score:.2f}"
        pen.rectangle(corners, outline=colour, width=weight)
        at = (max(0, min(corners[0] + weight, image.width - pen.textlength(label, font))), corners[1] + weight)
        pen.rectangle(pen.textbbox(at, label, font), fill=colour)
        pen.text(at, label, "black", font)
