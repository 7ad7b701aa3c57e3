"""What report.json holds."""

from typing import Literal

from msgspec import Struct

from hcompile.provenance import Provenance
from hcompile.settings import Origin, RoundingCost, Settings

FORMAT_VERSION = 2

Verdict = Literal["pass", "unproven", "fail"]


class Interval(Struct):
    """The change in mAP, as a share of the float head's."""

    change: float
    low: float
    high: float
    confidence: float
    deviation: float = 0  # of the change, over the resamplings


class OperatingPoint(Struct):
    """At IoU 0.5 and score 0.3."""

    precision: float
    recall: float
    true_positives: int


class OutputError(Struct):
    """Of one of a network's outputs."""

    name: str
    error: float  # in its own units
    relative: float  # over its channels, each as a share of its spread
    worst_channel: float


class Agreement(Struct, kw_only=True):
    """With the float head; needs no labels. Errors are root mean squares."""

    # A head's three outputs have these, and a network's have `outputs`.
    class_logit_error: float | None = None
    box_log_error: float | None = None
    centerness_error: float | None = None
    error_by_band: list[float] = []
    error_by_class: list[float] = []
    outputs: list[OutputError] = []
    detections: float | None  # the share of both heads' detection scores that has a counterpart in the other
    detection_count: float  # how many pairs of equal score would carry as much evidence
    decisions: float | None  # the share of (location, class) pairs on the same side of score 0.3, or with the same gate
    positive_decisions: float | None  # intersection over union of the positive ones
    positive_count: int  # the size of that union
    # At the detections, as `estimate` defines them. A report of 0.1.0 has none of these.
    score_error: float | None = None
    box_shift: float | None = None
    box_growth: float | None = None
    estimated_drop: float | None = None
    drop_by_class: list[float] = []


class Limit(Struct):
    """An error and its ceiling, or a share and its floor."""

    measure: str
    kind: Literal["ceiling", "floor"]
    value: float
    bound: float
    met: bool


class HeadResult(Struct, kw_only=True):
    mAP: float | None = None
    coco: dict[str, float] | None = None
    operating_point: OperatingPoint | None = None
    class_AP: list[float | None] | None = None
    interval: Interval | None = None
    agreement: Agreement | None = None
    limits: list[Limit] = []
    runtime: str = ""


class Check(Struct):
    name: str
    verdict: Verdict
    detail: str


class SetReport(Struct, kw_only=True):
    name: str
    verdict: Verdict
    images: int
    annotated_images: int | None
    fingerprint: str  # of which images and labels were scored
    heads: dict[str, HeadResult]
    mismatches: dict[str, int]
    checks: list[Check]
    max_drop: float | None = None  # in version 1, the whole report's
    least_max_drop: float | None = None  # with which the checks on accuracy would all pass
    notes: list[str]
    class_names: list[str]
    checkpoint: Origin
    settings: Settings
    provenance: Provenance | None = None
    rounding_costs: list[RoundingCost]


class Report(Struct, kw_only=True):
    """With several sets, `images` and `mismatches` are sums, each head's mAP a mean, and `max_drop` the largest."""

    format_version: int = FORMAT_VERSION
    verdict: Verdict
    images: int
    heads: dict[str, HeadResult]
    mismatches: dict[str, int]
    max_drop: float
    sets: list[SetReport]

    def problems(self, strict: bool = False) -> list[str]:
        """What makes the exit status 1."""
        unwelcome = ("fail", "unproven") if strict else ("fail",)
        return [
            f"{each.name}: {check.detail}" for each in self.sets for check in each.checks if check.verdict in unwelcome
        ]


def worst(judged: list[Check] | list[SetReport]) -> Verdict:
    verdicts = {each.verdict for each in judged}
    return "fail" if "fail" in verdicts else "unproven" if "unproven" in verdicts or not verdicts else "pass"


def combine(sets: list[SetReport]) -> Report:
    heads, mismatches = dict(sets[0].heads), dict(sets[0].mismatches)
    if len(sets) > 1:
        for name in dict.fromkeys(name for each in sets for name in each.heads):
            maps = [found for each in sets if name in each.heads and (found := each.heads[name].mAP) is not None]
            heads[name] = HeadResult(mAP=sum(maps) / len(maps) if maps else None)
        names = dict.fromkeys(name for each in sets for name in each.mismatches)
        mismatches = {name: sum(each.mismatches.get(name, 0) for each in sets) for name in names}
    return Report(
        verdict=worst(sets),
        images=sum(each.images for each in sets),
        heads=heads,
        mismatches=mismatches,
        max_drop=max(each.max_drop or 0 for each in sets),
        sets=sets,
    )
