"""Finds the sparsest level that keeps enough mAP, and confirms it on images that took no part in finding it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tqdm import tqdm

from hcompile.errors import InputError
from hcompile.heads.base import BuiltInHead
from hcompile.heads.models import decoder_for
from hcompile.train.evaluation import evaluate, mean_precision
from hcompile.train.examples import Examples
from hcompile.train.sparsity import Schedule, by_magnitude, by_tuning, count_nonzero
from hcompile.verify.matching import Matches

SEARCH, CONFIRMATION = "search", "confirmation"
METHODS = ("tuned", "joint", "per-tensor")


class Trial(NamedTuple):
    images: str  # search or confirmation
    nonzero: int
    mAP: float
    passed: bool


@dataclass
class Evaluator:
    """The first head that it sees on each set of images sets the standard there."""

    sets: dict[str, Examples]
    keep: float
    bar: tqdm
    trials: list[Trial] = field(default_factory=list)
    originals: dict[str, Matches] = field(default_factory=dict)
    accepted: dict[str, Matches] = field(default_factory=dict)  # of the last head that passed

    def passes(self, head: BuiltInHead, images: str) -> bool:
        matches = evaluate(head, self.sets[images], decoder_for(head.layout, head.settings))
        found, original = mean_precision(matches), mean_precision(self.originals.setdefault(images, matches))
        if not original:
            raise InputError(f"the head's mAP is 0 on the {len(self.sets[images])} {images} images: nothing to keep")
        self.trials.append(Trial(images, count_nonzero(head), found, passed := found >= self.keep * original))
        if passed:
            self.accepted[images] = matches
        self.bar.update(len(self.sets[images]))
        return passed


def prune(head: BuiltInHead, method: str, evaluator: Evaluator, tuning: Examples) -> BuiltInHead:
    for images in evaluator.sets:
        evaluator.passes(head, images)
    if method == "tuned":
        return bisect(by_tuning(head, tuning), evaluator)
    sizes = {name: weight.numel() for name, weight in head.matrices().items()}
    largest_first = sorted(sizes, key=lambda name: -sizes[name])
    for names in [largest_first] if method == "joint" else [[name] for name in largest_first]:
        head = bisect(by_magnitude(head, names), evaluator)
    return head


def bisect(schedule: Schedule, evaluator: Evaluator) -> BuiltInHead:
    """A level that fails confirmation is rolled back, by twice as many levels each time, at worst to level 0."""
    low, high = 0, schedule.top + 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if evaluator.passes(schedule.level(middle), SEARCH) else (low, middle)
    found, retreat = low, 1
    while low:
        head = schedule.level(low)
        if (low == found or evaluator.passes(head, SEARCH)) and evaluator.passes(head, CONFIRMATION):
            break
        low, retreat = max(0, low - retreat), 2 * retreat
    return schedule.level(low)
