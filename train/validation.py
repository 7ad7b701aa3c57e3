"""The images that choose a run's best weights, and take no other part in training."""

import re
from collections import Counter
from pathlib import PurePosixPath

import numpy as np

from hcompile.train.examples import Examples

SHARE, MOST_IMAGES = 0.1, 300
CLASS_SHARE = 0.2  # no class loses more of its images


def hold_out(examples: Examples, seed: int) -> tuple[Examples, Examples]:
    """The images to learn from, and those to validate on. A very small set has none to spare."""
    classes = [{box.category for box in sample.boxes if not box.crowd} for sample in examples.samples]
    counts = Counter(category for each in classes for category in each)
    spare = Counter({category: int(CLASS_SHARE * count) for category, count in counts.items()})
    groups, wanted = _copies(examples), min(round(SHARE * len(examples)), MOST_IMAGES)
    held: list[int] = []
    for group in (groups[k] for k in np.random.default_rng(seed).permutation(len(groups))):
        taken = Counter(category for index in group for category in classes[index])
        if len(held) + len(group) <= wanted and taken <= spare:
            held, spare = held + group, spare - taken
    held = held if any(classes[index] for index in held) else []
    return examples.subset(np.setdiff1d(np.arange(len(examples)), held)), examples.subset(sorted(held))


def _copies(examples: Examples) -> list[list[int]]:
    """The images, grouped with their copies. Roboflow names each augmented one ORIGINAL.rf.HASH.jpg."""
    groups: dict[str, list[int]] = {}
    originals: dict[str, str] = {}
    for index, (sample, hashes) in enumerate(zip(examples.samples, examples.hashes, strict=True)):
        original = re.sub(r"\.rf\.\w+$", "", str(PurePosixPath(sample.name).parent / PurePosixPath(sample.name).stem))
        groups.setdefault(originals.setdefault(hashes.features or original, original), []).append(index)
    return list(groups.values())
