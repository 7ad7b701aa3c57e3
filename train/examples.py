"""Labelled features to learn from, and the checks that their labels must pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.data.dataset import Box, Dataset, Sample
from hcompile.data.features import Features, fingerprint
from hcompile.errors import InputError
from hcompile.runtime.decode import Decoder
from hcompile.settings import Settings

HELD_OUT = 0.2  # of the images, where no others are given to score on
OVERHANG = 0.02  # of the image's side: labelling tools leave this much by rounding


@dataclass(frozen=True)
class Examples:
    features: Features
    rows: list[tuple[Sample, int]]
    category_ids: list[int]
    class_names: list[str]
    channels: int

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def samples(self) -> list[Sample]:
        return [sample for sample, _ in self.rows]

    def image(self, index: int) -> torch.Tensor:
        """[1, C, H, W], with channels last in memory, where pooling and upsampling are quickest."""
        sample, row = self.rows[index]
        stored = self.features[row]
        if len(stored) != self.channels:
            raise InputError(f"{self.features.label} has {len(stored)} channels for {sample.name}, not {self.channels}")
        image = torch.from_numpy(stored.astype(stored.dtype.newbyteorder("="), copy=False)).float()
        if not image.sum().isfinite():
            raise InputError(f"{self.features.label}: the features of {sample.name} hold NaN or infinity")
        return image.flatten(1).T.contiguous().view(1, *image.shape[1:], -1).permute(0, 3, 1, 2)

    def subset(self, indices: Sequence[int] | np.ndarray) -> "Examples":
        return replace(self, rows=[self.rows[index] for index in indices])

    def unlike(self, other: "Examples") -> "Examples":
        """Less the images whose features `other` has too."""
        taken = {fingerprint(other.features[row]) for _, row in other.rows}
        return replace(self, rows=[each for each in self.rows if fingerprint(self.features[each[1]]) not in taken])

    def split(self, share: float, seed: int) -> tuple["Examples", "Examples"]:
        """The rest, and a random `share` of the images."""
        if len(self) < 2:
            raise InputError(f"{self.features.label} has one labelled image, and some must be held out")
        order, count = np.random.default_rng(seed).permutation(len(self)), max(1, round(share * len(self)))
        return self.subset(np.sort(order[count:])), self.subset(np.sort(order[:count]))


def labelled_categories(dataset: Dataset) -> list[int]:
    """A class for every category, bar an unused category 0 in a COCO file: Roboflow's parent of the others."""
    ids = list(dataset.categories)
    if not dataset.lists_categories:
        return list(range(max(ids, default=0) + 1))
    parent = dataset.path.suffix.lower() == ".json" and ids[:1] == [0]
    return ids[1:] if parent and all(box.category for sample in dataset.samples for box in sample.boxes) else ids


def check_labels(dataset: Dataset, with_features: Sequence[Sample], limit: int | None) -> list[str]:
    """Refuses labels that cannot be meant, and returns a note on each kind of flaw that training works around."""
    flawed: dict[str, list[str]] = {}
    samples, usable = with_features[:limit], 0
    for sample in samples:
        width, height = sample.size
        for box in sample.boxes:
            entry = f"the box [{box.x:g}, {box.y:g}, {box.width:g}, {box.height:g}] of {sample.name}"
            if not (0 <= box.x + box.width / 2 <= width and 0 <= box.y + box.height / 2 <= height):
                raise InputError(
                    f"{dataset.path}: {entry} has its centre outside that {width} x {height} image; "
                    "boxes are x, y, width and height in pixels"
                )
            if _is_empty(box):
                flawed.setdefault("is empty, and is not learned", []).append(entry)
            elif max(-box.x / width, -box.y / height, *_far_overhangs(box, width, height)) > OVERHANG:
                flawed.setdefault("reaches outside its image, and is clipped", []).append(entry)
            usable += not (box.crowd or _is_empty(box))
    if len(with_features) < min(len(dataset.samples), limit or len(dataset.samples)):
        present = {sample.id for sample in with_features}
        flawed["has no features, and is left out"] = [each.name for each in dataset.samples if each.id not in present]
    notes = [
        f"{dataset.path}: {entries[0]} {flaw}" + (f" (as are {len(entries) - 1} more)" if entries[1:] else "")
        for flaw, entries in flawed.items()
    ]
    if not usable:
        raise InputError("; ".join([f"{dataset.path} has no box to learn from in its {len(samples)} images", *notes]))
    return notes


def band_grids(grid: ir.Grid, count: int) -> list[tuple[int, int, int]]:
    """Each band's reduction, rows and columns."""
    if min(grid) < (least := 2 ** (count - 1)):
        raise InputError(f"{count} bands need a grid of at least {least} a side, not {grid[0]}x{grid[1]}")
    return [(2**band, grid[0] >> band, grid[1] >> band) for band in range(count)]


def make_decoder(settings: Settings, bands: int) -> Decoder:
    assert settings.grid
    return Decoder(msgspec.structs.asdict(settings), band_grids(settings.grid, bands))


def _is_empty(box: Box) -> bool:
    return min(box.width, box.height) <= 0 or max(box.width, box.height) <= 1


def _far_overhangs(box: Box, width: int, height: int) -> tuple[float, float]:
    return (box.x + box.width) / width - 1, (box.y + box.height) / height - 1
