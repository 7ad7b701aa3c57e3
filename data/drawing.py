"""Draws detections on an image."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont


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
