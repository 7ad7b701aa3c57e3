"""Compares heads image by image, keeping only sums and detections."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from hcompile.compiler.ir.host import TensorSpec
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.data.images import Size
from hcompile.errors import MismatchError
from hcompile.runtime.decode import BaseDecoder, overlaps
from hcompile.verify.estimate import error_sums, estimate, gives_distances
from hcompile.verify.outputs import channel_sums, output_errors
from hcompile.verify.report import Agreement
from hcompile.verify.scoring import OPERATING_SCORE

FLOAT, INTEGER = "float", "integer"
COUNTERPART_IOU = 0.5


class Observation(msgspec.Struct, array_like=True, gc=False):
    """One head on one image. Errors are summed squares against the float head; its own are against its mean."""

    mismatches: int | None  # against the integer head
    # Of a head's three outputs, or else of a network's.
    class_errors: bytes = b""
    band_errors: list[float] = []
    box_error: float = 0
    centerness_error: float = 0
    box_locations: int = 0  # a head of gates has boxes and centerness only where some gate is on
    channel_sums: list[bytes] = []
    # If there is a decoder.
    rows: bytes = b""
    decisions: int = 0
    shared_positives: int = 0
    all_positives: int = 0  # in either head
    detection_errors: bytes = b""
    shared_score: float = 0
    total_score: float = 0
    squared_score: float = 0

    @property
    def detections(self) -> np.ndarray:
        return np.frombuffer(self.rows, np.float32).reshape(-1, 6)


def gives_gates(decoder: BaseDecoder | None) -> bool:
    return bool(decoder and decoder.settings.get("decisions"))


def count_mismatches(a: Sequence[np.ndarray], b: Sequence[np.ndarray]) -> int:
    """Outputs are below 2^23, so their floats differ exactly where their integers do."""
    return sum(int(np.count_nonzero(x != y)) for x, y in zip(a, b, strict=True))


def observe(
    outputs: Mapping[str, Outputs],
    size: Size,
    decoder: BaseDecoder | None,
    band_sizes: Sequence[int],
    specs: Sequence[TensorSpec] = (),
) -> dict[str, Observation]:
    """`outputs` holds one image's, without the batch axis, with the float head's first. A network has no bands."""
    result: dict[str, Observation] = {}
    reference, gates = outputs[FLOAT], gives_gates(decoder)
    for name, output in outputs.items():
        _check_shapes(name, output, reference)
        mismatches = count_mismatches(output, outputs[INTEGER]) if INTEGER in outputs and name != FLOAT else None
        if mismatches == 0 and name != INTEGER:
            result[name] = result[INTEGER]  # the same numbers decode to the same boxes
            continue
        own = result[name] = Observation(mismatches)
        if not band_sizes:
            own.channel_sums = channel_sums(output, reference, specs)
        if decoder is None:
            continue
        scores, boxes = decoder.read(output)
        detections = decoder.from_scores(scores, boxes, *size)
        positive = output[0] > 0.5 if gates else scores >= OPERATING_SCORE
        if name == FLOAT:
            float_detections, float_positive, float_reading = detections, positive, (scores, boxes)
        own.rows, own.decisions = detections.tobytes(), positive.size
        own.shared_positives = int(np.count_nonzero(positive & float_positive))
        own.all_positives = int(np.count_nonzero(positive | float_positive))
        if band_sizes:
            boxed = positive.any(axis=1) & float_positive.any(axis=1) if gates else slice(None)
            _add_head_errors(own, output, reference, boxed, decoder, band_sizes, is_float=name == FLOAT)
        if name != FLOAT:
            own.detection_errors = error_sums(scores, boxes, float_reading, decoder).tobytes()
            own.shared_score, own.total_score, own.squared_score = _score_sums(float_detections, detections, decoder)
    return result


def _add_head_errors(
    own: Observation,
    output: Outputs,
    reference: Outputs,
    boxed: Any,
    decoder: BaseDecoder,
    band_sizes: Sequence[int],
    is_float: bool,
) -> None:
    # An error in a logarithm is relative. One in a distance is made so, that the same limit may serve.
    lengths = abs(reference[1][reference[1] != 0]) if gives_distances(decoder) else ()
    box_unit = np.mean(lengths) if len(lengths) else 1
    ours, theirs = ((classes, boxes[boxed], centerness[boxed]) for classes, boxes, centerness in (output, reference))
    classes, boxes, centerness = (
        a - (b.sum(axis=0) / max(len(b), 1) if is_float else b) for a, b in zip(ours, theirs, strict=True)
    )
    squares = np.array([np.einsum("lk,lk->k", band, band) for band in np.split(classes, np.cumsum(band_sizes)[:-1])])
    own.class_errors, own.band_errors = squares.sum(axis=0, dtype=np.float32).tobytes(), squares.sum(axis=1).tolist()
    own.box_error, own.centerness_error = float(np.square(boxes / box_unit).sum()), float(np.square(centerness).sum())
    own.box_locations = len(boxes)


def _check_shapes(name: str, output: Outputs, reference: Outputs) -> None:
    found, wanted = ([list(each.shape) for each in arrays] for arrays in (output, reference))
    if found != wanted:
        raise MismatchError(f"the {name} head gives outputs of the shapes {found}, and the float head {wanted}")


def have_counterparts(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which detections of each list have one of their class in about the same place in the other."""
    close = overlaps(a, b) >= COUNTERPART_IOU
    return np.asarray(close.any(axis=1)), np.asarray(close.any(axis=0))


def _score_sums(a: np.ndarray, b: np.ndarray, decoder: BaseDecoder) -> tuple[float, float, float]:
    """Scores count from the cut-off, so a box that only just made one list weighs next to nothing."""
    full = [rows[-1, 4] for rows in (a, b) if len(rows) == decoder.settings["max_detections"]]
    cutoff = min(full) if len(full) == 2 else decoder.settings["score_threshold"]
    weights = np.concatenate([a[:, 4], b[:, 4]]).astype(float) - cutoff
    return float(weights[np.concatenate(have_counterparts(a, b))].sum()), float(weights.sum()), float(weights @ weights)


def agreement(
    own: Sequence[Observation], band_sizes: Sequence[int], widening: float = 1, specs: Sequence[TensorSpec] = ()
) -> Agreement:
    def total(field: str) -> float:
        return sum(getattr(each, field) for each in own)

    def summed(field: str) -> np.ndarray:
        rows = np.frombuffer(b"".join(getattr(each, field) for each in own), np.float32)
        return rows.reshape(len(own), rows.size // len(own)).sum(axis=0, dtype=float)

    shared, either, score = total("shared_positives"), total("all_positives"), total("total_score")
    at_detections = summed("detection_errors")
    found = Agreement(
        detections=total("shared_score") / score if score > 0 else None,
        detection_count=score**2 / total("squared_score") / 2 if score > 0 else 0,
        decisions=1 - (either - shared) / total("decisions") if total("decisions") else None,
        positive_decisions=shared / either if either else None,
        positive_count=int(either),
        **(estimate(at_detections.reshape(4, -1), widening, not band_sizes)._asdict() if at_detections.size else {}),
    )
    if not band_sizes:
        return msgspec.structs.replace(found, outputs=output_errors([each.channel_sums for each in own], specs))
    box_locations, by_class = max(total("box_locations"), 1), summed("class_errors") / (len(own) * sum(band_sizes))
    by_band = np.mean([each.band_errors for each in own], axis=0) / band_sizes / len(by_class)
    return msgspec.structs.replace(
        found,
        class_logit_error=float(np.sqrt(by_class.mean())),
        box_log_error=(total("box_error") / box_locations / 4) ** 0.5,
        centerness_error=(total("centerness_error") / box_locations) ** 0.5,
        error_by_band=np.sqrt(by_band).tolist(),
        error_by_class=np.sqrt(by_class).tolist(),
    )
