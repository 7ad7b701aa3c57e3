"""Compares heads image by image, keeping only sums and detections."""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from hcompile.compiler.interpreter import Outputs
from hcompile.runtime.decode import Decoder, overlaps, scores
from hcompile.runtime.images import Size
from hcompile.verify.report import Agreement
from hcompile.verify.scoring import OPERATING_SCORE

FLOAT, INTEGER = "float", "integer"
COUNTERPART_IOU = 0.5


class Observation(msgspec.Struct, array_like=True, gc=False):
    """One head on one image. All but `mismatches` is measured against the float head."""

    rows: bytes
    mismatches: int | None
    class_errors: bytes  # summed squares, by class; the float head has its squared spread here
    band_errors: list[float]
    box_error: float
    centerness_error: float
    shared_positives: int
    positives: int
    shared_score: float
    total_score: float

    @property
    def detections(self) -> np.ndarray:
        return np.frombuffer(self.rows, np.float32).reshape(-1, 6)


def count_mismatches(a: Sequence[np.ndarray], b: Sequence[np.ndarray]) -> int:
    """Outputs are below 2^23, so their floats differ exactly where their integers do."""
    return sum(int(np.count_nonzero(x != y)) if x.shape == y.shape else y.size for x, y in zip(a, b, strict=True))


def observe(
    outputs: Mapping[str, Outputs], size: Size, decoder: Decoder, band_starts: np.ndarray
) -> dict[str, Observation]:
    """`outputs` holds one image's, without the batch axis, with the float head's first."""
    result: dict[str, Observation] = {}
    reference = outputs[FLOAT]
    for name, output in outputs.items():
        mismatches = count_mismatches(output, outputs[INTEGER]) if INTEGER in outputs and name != FLOAT else None
        if mismatches == 0 and name != INTEGER:
            result[name] = result[INTEGER]  # the same numbers decode to the same boxes
            continue
        every_score = scores(output[0], output[2])
        detections, positive = decoder.from_scores(every_score, output[1], *size), every_score >= OPERATING_SCORE
        if name == FLOAT:
            float_detections, float_positive = detections, positive
            differences = [each - each.mean(axis=0) for each in output]
        else:
            differences = [ours - theirs for ours, theirs in zip(output, reference, strict=True)]
        squares = (
            np.add.reduceat(np.square(differences[0]), band_starts)
            if len(band_starts) > 1
            else np.square(differences[0]).sum(0)[None]
        )
        result[name] = Observation(
            detections.tobytes(),
            mismatches,
            squares.sum(axis=0, dtype=np.float32).tobytes(),
            squares.sum(axis=1).tolist(),
            float(np.square(differences[1]).sum()),
            float(np.square(differences[2]).sum()),
            int(np.count_nonzero(positive & float_positive)),
            int(np.count_nonzero(positive)),
            *((0.0, 0.0) if name == FLOAT else _shared_score(float_detections, detections, decoder)),
        )
    return result


def _shared_score(a: np.ndarray, b: np.ndarray, decoder: Decoder) -> tuple[float, float]:
    """Scores count from the cut-off, so a box that only just made one list weighs next to nothing."""
    full = [rows[-1, 4] for rows in (a, b) if len(rows) == decoder.settings["max_detections"]]
    cutoff = min(full) if len(full) == 2 else decoder.settings["score_threshold"]
    close = overlaps(a, b) >= COUNTERPART_IOU
    weights = np.concatenate([a[:, 4], b[:, 4]]).astype(float) - cutoff
    return float(weights @ np.concatenate([close.any(axis=1), close.any(axis=0)])), float(weights.sum())


def agreement(own: Sequence[Observation], reference: Sequence[Observation], band_sizes: Sequence[int]) -> Agreement:
    def total(field: str, observations: Sequence[Observation] = own) -> float:
        return sum(getattr(each, field) for each in observations)

    locations = len(own) * sum(band_sizes)
    by_class = np.sum([np.frombuffer(each.class_errors, np.float32) for each in own], axis=0, dtype=float) / locations
    by_band = np.mean([each.band_errors for each in own], axis=0) / band_sizes / len(by_class)
    shared, float_positives = total("shared_positives"), total("positives", reference)
    either = total("positives") + float_positives - shared
    return Agreement(
        class_logit_error=float(np.sqrt(by_class.mean())),
        box_log_error=(total("box_error") / locations / 4) ** 0.5,
        centerness_error=(total("centerness_error") / locations) ** 0.5,
        worst_class_error=float(np.sqrt(by_class.max())),
        detections=total("shared_score") / total("total_score") if total("total_score") > 0 else None,
        decisions=1 - (either - shared) / locations / len(by_class),
        positive_decisions=shared / either if either else None,
        float_positives=int(float_positives),
        error_by_band=np.sqrt(by_band).tolist(),
        error_by_class=np.sqrt(by_class).tolist(),
    )
