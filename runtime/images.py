"""Reading images, letterboxing them, and drawing boxes on them."""

import colorsys
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from hcompile.errors import InputError, reading
from hcompile.runtime.decode import placement

SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"}
MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
EXIF_ORIENTATION = 0x0112

Size = tuple[int, int]  # width, height


def list_images(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder of images")
    paths = (Path(root, name).relative_to(folder) for root, _, names in os.walk(folder) for name in names)
    found = sorted(
        path.as_posix()
        for path in paths
        if path.suffix.lower() in SUFFIXES and not any(part.startswith(".") for part in path.parts)
    )
    if not found:
        raise InputError(f"{folder} holds no images")
    return found


def same_shape(a: Size, b: Size) -> bool:
    """Whether one could be the other, resized."""
    return abs(a[0] * b[1] - a[1] * b[0]) <= 1.5 * max(*a, *b) + 0.005 * a[0] * b[1]


def image_size(path: Path) -> Size:
    """As `open_image` gives it, from the header alone."""
    with reading(f"the image {path}", Image.DecompressionBombError), Image.open(path) as image:
        turned = image.getexif().get(EXIF_ORIENTATION) in (5, 6, 7, 8)
        return (image.height, image.width) if turned else image.size


def open_image(path: Path, labelled_size: Size | None = None) -> Image.Image:
    """Upright and in RGB, unless its labels were evidently drawn on it as it is stored."""
    with reading(f"the image {path}", Image.DecompressionBombError, SyntaxError), Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if labelled_size and not same_shape(image.size, labelled_size):
            if not same_shape(stored.size, labelled_size):
                raise InputError(
                    f"{path} is {image.width} x {image.height}, but is labelled as {labelled_size[0]} x {labelled_size[1]}"
                )
            image = stored
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert("RGB")


def letterboxed(image: Image.Image, frame: Size, letterbox: str) -> np.ndarray:
    """A backbone's input [3, H, W]."""
    scale, left, top = placement(*image.size, frame, letterbox)
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    canvas = Image.new("RGB", frame)
    canvas.paste(image.resize(size, Image.Resampling.BILINEAR), (int(left), int(top)))
    return ((np.asarray(canvas, np.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


def class_colour(index: int) -> str:
    return "#" + "".join(f"{round(255 * part):02x}" for part in colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.7, 1))


def draw_boxes(image: Image.Image, detections: np.ndarray, class_names: Sequence[str]) -> None:
    pen, weight = ImageDraw.Draw(image), max(2, max(image.size) // 320)
    font = ImageFont.load_default(6 * weight)
    for *corners, score, index in detections[::-1].tolist():
        colour, label = class_colour(int(index)), f"{' '.join(class_names[int(index)].split())} {score:.2f}"
        pen.rectangle(corners, outline=colour, width=weight)
        at = (corners[0] + weight, corners[1] + weight)
        pen.rectangle(pen.textbbox(at, label, font), fill=colour)
        pen.text(at, label, "black", font)
