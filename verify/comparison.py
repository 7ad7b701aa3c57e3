"""Compares heads image by image, keeping only sums and detections."""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from hcompile.compiler.ir.interpreter import Outputs
from hcompile.data.images import Size
from hcompile.errors import MismatchError
from hcompile.runtime.decode import Decoder, overlaps
from hcompile.verify.estimate import error_sums, estimate, gives_distances
from hcompile.verify.report import Agreement
from hcompile.verify.scoring import OPERATING_SCORE

FLOAT, INTEGER = "float", "integer"
COUNTERPART_IOU = 0.5


class Observation(msgspec.Struct, array_like=True, gc=False):
    """One head on one image. Errors are summed squares against the float head; its own are against its mean."""

    rows: bytes
    mismatches: int | None  # against the integer head
    class_errors: bytes
    band_errors: list[float]
    box_error: float
    centerness_error: float
    box_locations: int  # a head of gates has boxes and centerness only where some gate is on
    shared_positives: int
    all_positives: int  # in either head
    detection_errors: bytes = b""
    shared_score: float = 0
    total_score: float = 0
    squared_score: float = 0

    @property
    def detections(self) -> np.ndarray:
        return np.frombuffer(self.rows, np.float32).reshape(-1, 6)


def gives_gates(decoder: Decoder) -> bool:
    return bool(decoder.settings.get("decisions"))


def count_mismatches(a: Sequence[np.ndarray], b: Sequence[np.ndarray]) -> int:
    """Outputs are below 2^23, so their floats differ exactly where their integers do."""
    return sum(int(np.count_nonzero(x != y)) for x, y in zip(a, b, strict=True))


def observe(
    outputs: Mapping[str, Outputs], size: Size, decoder: Decoder, band_sizes: Sequence[int]
) -> dict[str, Observation]:
    """`outputs` holds one image's, without the batch axis, with the float head's first."""
    result: dict[str, Observation] = {}
    reference, gates = outputs[FLOAT], gives_gates(decoder)
    # An error in a logarithm is relative. One in a distance is made so, that the same limit may serve.
    lengths = abs(reference[1][reference[1] != 0]) if gives_distances(decoder) else ()
    box_unit = np.mean(lengths) if len(lengths) else 1
    for name, output in outputs.items():
        _check_shapes(name, output, reference)
        mismatches = count_mismatches(output, outputs[INTEGER]) if INTEGER in outputs and name != FLOAT else None
        if mismatches == 0 and name != INTEGER:
            result[name] = result[INTEGER]  # the same numbers decode to the same boxes
            continue
        every_score = decoder.scores(output[0], output[2])
        detections = decoder.from_scores(every_score, output[1], *size)
        positive = output[0] > 0.5 if gates else every_score >= OPERATING_SCORE
        if name == FLOAT:
            float_detections, float_positive, float_scores = detections, positive, every_score
        boxed = positive.any(axis=1) & float_positive.any(axis=1) if gates else slice(None)
        ours, theirs = (
            (classes, boxes[boxed], centerness[boxed]) for classes, boxes, centerness in (output, reference)
        )
        classes, boxes, centerness = (
            a - (b.sum(axis=0) / max(len(b), 1) if name == FLOAT else b) for a, b in zip(ours, theirs, strict=True)
        )
        squares = np.array(
            [np.einsum("lk,lk->k", band, band) for band in np.split(classes, np.cumsum(band_sizes)[:-1])]
        )
        result[name] = Observation(
            detections.tobytes(),
            mismatches,
            squares.sum(axis=0, dtype=np.float32).tobytes(),
            squares.sum(axis=1).tolist(),
            float(np.square(boxes / box_unit).sum()),
            float(np.square(centerness).sum()),
            len(boxes),
            int(np.count_nonzero(positive & float_positive)),
            int(np.count_nonzero(positive | float_positive)),
        )
        if name != FLOAT:
            own = result[name]
            own.detection_errors = error_sums(every_score, output[1], (float_scores, reference[1]), decoder).tobytes()
            own.shared_score, own.total_score, own.squared_score = _weigh(float_detections, detections, decoder)
    return result


def _check_shapes(name: str, output: Outputs, reference: Outputs) -> None:
    found, wanted = ([list(each.shape) for each in arrays] for arrays in (output, reference))
    if found != wanted:
        raise MismatchError(f"the {name} head gives outputs of the shapes {found}, and the float head {wanted}")


def have_counterparts(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which detections of each list have one of their class in about the same place in the other."""
    close = overlaps(a, b) >= COUNTERPART_IOU
    return np.asarray(close.any(axis=1)), np.asarray(close.any(axis=0))


def _weigh(a: np.ndarray, b: np.ndarray, decoder: Decoder) -> tuple[float, float, float]:
    """Scores count from the cut-off, so a box that only just made one list weighs next to nothing."""
    full = [rows[-1, 4] for rows in (a, b) if len(rows) == decoder.settings["max_detections"]]
    cutoff = min(full) if len(full) == 2 else decoder.settings["score_threshold"]
    weights = np.concatenate([a[:, 4], b[:, 4]]).astype(float) - cutoff
    return float(weights[np.concatenate(have_counterparts(a, b))].sum()), float(weights.sum()), float(weights @ weights)


def agreement(own: Sequence[Observation], band_sizes: Sequence[int], widening: float = 1) -> Agreement:
    def total(field: str) -> float:
        return sum(getattr(each, field) for each in own)

    def summed(field: str) -> np.ndarray:
        rows = np.frombuffer(b"".join(getattr(each, field) for each in own), np.float32)
        return rows.reshape(len(own), rows.size // len(own)).sum(axis=0, dtype=float)

    locations, box_locations = len(own) * sum(band_sizes), max(total("box_locations"), 1)
    by_class, at_detections = summed("class_errors") / locations, summed("detection_errors")
    by_band = np.mean([each.band_errors for each in own], axis=0) / band_sizes / len(by_class)
    shared, either, score = total("shared_positives"), total("all_positives"), total("total_score")
    return Agreement(
        class_logit_error=float(np.sqrt(by_class.mean())),
        box_log_error=(total("box_error") / box_locations / 4) ** 0.5,
        centerness_error=(total("centerness_error") / box_locations) ** 0.5,
        detections=total("shared_score") / score if score > 0 else None,
        detection_count=score**2 / total("squared_score") / 2 if score > 0 else 0,
        decisions=1 - (either - shared) / locations / len(by_class),
        positive_decisions=shared / either if either else None,
        positive_count=int(either),
        error_by_band=np.sqrt(by_band).tolist(),
        error_by_class=np.sqrt(by_class).tolist(),
        **(estimate(at_detections.reshape(4, -1), widening)._asdict() if at_detections.size else {}),
    )
