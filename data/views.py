"""Augmented copies of an image: mirrored, zoomed and shifted. The image's file decides how, so they can be cached."""

import hashlib
from typing import NamedTuple

from PIL import Image, ImageOps

from hcompile.data.dataset import Box, Sample
from hcompile.data.images import Size

ZOOMS = (0.75, 1.5)  # of the size at which the image just fits the frame
STRETCH = 1.1
SLACK = 0.03  # of the frame: room to shift an image that fills it, by about a patch
LEAST_VISIBLE = 0.3  # of a box's area


class View(NamedTuple):
    """Where an image lies on the backbone's input, in that input's pixels."""

    frame: Size
    size: Size
    corner: tuple[int, int]
    mirrored: bool

    def render(self, image: Image.Image) -> Image.Image:
        resized, canvas = image.resize(self.size, Image.Resampling.BILINEAR), Image.new("RGB", self.frame)
        canvas.paste(ImageOps.mirror(resized) if self.mirrored else resized, self.corner)
        return canvas

    def label(self, sample: Sample) -> Sample:
        """With the boxes of which enough is in view."""
        (width, height), boxes = sample.size, []
        for box in sample.boxes:
            left = width - box.x - box.width if self.mirrored else box.x
            xs, across = self._span(0, left / width, (left + box.width) / width)
            ys, down = self._span(1, box.y / height, (box.y + box.height) / height)
            if across * down >= LEAST_VISIBLE:
                boxes.append(Box.around(box.category, xs, ys, box.crowd))
        return Sample(sample.id, sample.name, self.frame, boxes)

    def _span(self, axis: int, *shares: float) -> tuple[list[float], float]:
        """Two places in the image as places in the frame, and the share of what lies between them that is in view."""
        whole = [self.corner[axis] + min(max(share, 0), 1) * self.size[axis] for share in shares]
        seen = [min(max(place, 0), self.frame[axis]) for place in whole]
        return seen, (seen[1] - seen[0]) / max(whole[1] - whole[0], 1e-9)


def choose_view(file_hash: str, size: Size, frame: Size, number: int) -> View:
    """View 0 is the image as it is, so `number` counts from 1. Odd views are mirrored."""
    zoom, stretch, *shifts = (byte / 255 for byte in hashlib.sha256(f"{file_hash} {number}".encode()).digest()[:4])
    scale = min(frame[0] / size[0], frame[1] / size[1]) * ZOOMS[0] * (ZOOMS[1] / ZOOMS[0]) ** zoom
    stretch = STRETCH ** (2 * stretch - 1)
    sides = max(1, round(size[0] * scale * stretch)), max(1, round(size[1] * scale / stretch))
    left, top = (
        round((room - side) / 2 + (shift - 0.5) * (abs(room - side) + SLACK * room))
        for room, side, shift in zip(frame, sides, shifts, strict=True)
    )
    return View(frame, sides, (left, top), number % 2 == 1)
