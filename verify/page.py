"""The report as one self-contained HTML page."""

import base64
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from hcompile import __version__
from hcompile.data.dataset import Sample
from hcompile.data.drawing import class_colour
from hcompile.data.images import open_image
from hcompile.errors import InputError
from hcompile.settings import describe_settings
from hcompile.templates import renderer
from hcompile.terminal import plain
from hcompile.verify import tables, verdict
from hcompile.verify.comparison import FLOAT, have_counterparts
from hcompile.verify.parity import Evidence
from hcompile.verify.report import HeadResult, Report, SetReport

WORST_IMAGES = 6
BEST_BOXES, DIFFERING_BOXES = 4, 3
THUMBNAIL = 480


class Drawn(NamedTuple):
    corners: Sequence[float]
    class_index: int
    score: float | None = None
    differs: bool = False


def render_page(report: Report, evidence: Sequence[Evidence]) -> str:
    values = {
        "report": report,
        "sets": [(each.report, _distinct_heads(each.report), _worst_images(each)) for each in evidence],
        "tables": tables,
        "verdict": verdict,
        "describe_settings": describe_settings,
        "colour": class_colour,
        "version": __version__,
    }
    return renderer(__file__, plain=plain, of=_percent_of)("report.html", values)


def _percent_of(value: float, whole: float) -> str:
    """A CSS length. What is not a number fills its track."""
    share = value / whole if whole else 0
    return f"{100 * min(max(share, 0), 1) if math.isfinite(share) else 100:.2f}%"


def _distinct_heads(report: SetReport) -> list[tuple[str, HeadResult]]:
    """Those compared with the float head. Heads that gave the same numbers go under one name."""
    groups: dict[bytes, list[str]] = {}
    for name, result in report.heads.items():
        if result.agreement:
            groups.setdefault(msgspec.json.encode(result.agreement), []).append(name)
    return [(" = ".join(names), report.heads[names[0]]) for names in groups.values()]


def _worst_images(evidence: Evidence) -> list[dict[str, Any]]:
    """Those whose detections differ most from the float head's."""
    if not evidence.report.class_names:
        return []
    heads = {name: evidence.measured.by_head[name] for name in evidence.report.heads}
    class_of = {category: index for index, category in enumerate(evidence.category_ids)}

    def disagreement(position: int) -> float:
        return max(each[position].total_score - each[position].shared_score for each in heads.values())

    pictures = []
    for position in sorted(range(len(evidence.samples)), key=disagreement, reverse=True)[:WORST_IMAGES]:
        sample = evidence.samples[position]
        labels = [
            Drawn((box.x, box.y, box.x + box.width, box.y + box.height), class_of[box.category])
            for box in sample.boxes
            if box.category in class_of and not box.crowd
        ]
        panels = {"labels": labels} if labels else {}
        panels |= _head_panels({name: each[position].detections for name, each in heads.items()})
        pictures.append({"sample": sample, "panels": panels, "jpeg": _thumbnail(evidence.pictures, sample)})
    return pictures


def _head_panels(detections: dict[str, np.ndarray]) -> dict[str, list[Drawn]]:
    reference = detections[FLOAT]
    groups: dict[bytes, list[str]] = {}
    for name in (name for name in detections if name != FLOAT):
        groups.setdefault(detections[name].tobytes(), []).append(name)
    panels, everywhere = {}, np.ones(len(reference), bool)
    for names in groups.values():
        kept, shared = have_counterparts(reference, detections[names[0]])
        everywhere &= kept
        panels[" = ".join(names)] = _chosen_boxes(detections[names[0]], shared)
    return {FLOAT: _chosen_boxes(reference, everywhere)} | panels


def _chosen_boxes(rows: np.ndarray, shared: np.ndarray) -> list[Drawn]:
    chosen = np.union1d(np.arange(len(rows))[:BEST_BOXES], np.flatnonzero(~shared)[:DIFFERING_BOXES])
    return [Drawn(rows[k, :4].tolist(), int(rows[k, 5]), float(rows[k, 4]), not shared[k]) for k in chosen]


def _thumbnail(folder: Path | None, sample: Sample) -> str | None:
    # A name from an annotation file must not pull a picture from elsewhere into a page that gets shared.
    if folder is None or Path(sample.name).is_absolute() or ".." in Path(sample.name).parts:
        return None
    try:
        image = open_image(folder / sample.name, sample.size)
    except InputError:
        return None  # features may travel without their images
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=70)
    return base64.b64encode(buffer.getvalue()).decode()
