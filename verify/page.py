"""The report as one self-contained HTML page."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from hcompile.errors import InputError
from hcompile.runtime.images import class_colour, open_image
from hcompile.verify import tables
from hcompile.verify.comparison import FLOAT
from hcompile.verify.dataset import Sample
from hcompile.verify.parity import Evidence
from hcompile.verify.report import Report
from hcompile.verify.verdict import logit_error_limit

WORST_IMAGES = 6
BOXES_SHOWN = 8
THUMBNAIL = 400


def render_page(report: Report, evidence: Sequence[Evidence]) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    template = environment.from_string(Path(__file__).with_name("report.html.jinja").read_text("utf-8"))
    return template.render(
        report=report,
        sets=[(each.report, _worst_images(each)) for each in evidence],
        tables=tables,
        error_limit=logit_error_limit(report.max_drop),
        colour=class_colour,
    )


def _worst_images(evidence: Evidence) -> list[dict[str, Any]]:
    """Those whose detections differ most from the float head's."""
    heads = {name: evidence.measured.by_head[name] for name in evidence.report.heads}
    others = [observations for name, observations in heads.items() if name != FLOAT]
    class_of = {category: index for index, category in enumerate(evidence.category_ids)}

    def disagreement(position: int) -> float:
        return max((each[position].total_score - each[position].shared_score for each in others), default=0)

    pictures = []
    for position in sorted(range(len(evidence.samples)), key=disagreement, reverse=True)[:WORST_IMAGES]:
        sample = evidence.samples[position]
        labels = [
            (box.x, box.y, box.x + box.width, box.y + box.height, None, class_of[box.category])
            for box in sample.boxes
            if box.category in class_of and not box.crowd
        ]
        panels: dict[str, Any] = {"labels": labels} if labels else {}
        panels |= {name: each[position].detections[:BOXES_SHOWN].tolist() for name, each in heads.items()}
        pictures.append({"sample": sample, "panels": panels, "jpeg": _thumbnail(evidence.pictures, sample)})
    return pictures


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
