"""Draws detections on an image."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def class_colour(index: int) -> str:
    """Light enough for black text."""
    return "#" + "".join(f"{round(255 * part):02x}" for part in colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.5, 1))


def draw_boxes(image: Image.Image, detections: np.ndarray, class_names: Sequence[str]) -> None:
    """A label sits above its box, where it hides no small object. The best are drawn last, and no box crosses one."""
    pen, weight = ImageDraw.Draw(image), max(2, max(image.size) // 320)
    font, height, rows = ImageFont.load_default(7 * weight), 8 * weight, detections[::-1].tolist()
    for *corners, _, index in rows:
        pen.rectangle(corners, outline=class_colour(int(index)), width=weight)
    for left, top, _, _, score, index in rows:
        label = f"{' '.join(class_names[int(index)].split())} {score:.2f}"
        width = pen.textlength(label, font) + 2 * weight
        x, y = int(max(0, min(left, image.width - width))), int(max(0, top - height))
        pen.rectangle((x, y, x + width, y + height), fill=class_colour(int(index)))
        pen.text((x + weight, y + height // 2), label, "black", font, anchor="lm")
