"""Says where a loss of accuracy comes from."""

import math
from collections.abc import Sequence

from hcompile.runtime.artifact import Manifest
from hcompile.verify.report import Agreement, HeadResult

CLASSES_NAMED = 5
MOST_BITS = {"--weight-bits": 8, "--activation-bits": 16}


def explain_loss(
    result: HeadResult, reference: HeadResult, class_names: Sequence[str], manifest: Manifest | None
) -> list[str]:
    """`manifest` is None where another check has already named a cause that is not rounding."""
    assert result.agreement
    notes = [_blame_rounding(result.agreement, manifest)] if manifest and manifest.rounding_costs else []
    pairs = zip(class_names, reference.class_AP or (), result.class_AP or (), strict=False)
    if losses := sorted(
        (new - old, name, old, new) for name, old, new in pairs if old and new is not None and new < old
    ):
        listed = ", ".join(f"{name} ({old:.3f} -> {new:.3f})" for _, name, old, new in losses[:CLASSES_NAMED])
        notes.append(f"Classes that lost most AP: {listed}.")
    errors = sorted(zip(result.agreement.error_by_class, class_names, strict=True), reverse=True)
    listed = ", ".join(f"{name} ({error:.2g})" for error, name in errors[:CLASSES_NAMED])
    return [*notes, f"Classes with the largest error: {listed}."]


def _blame_rounding(found: Agreement, manifest: Manifest) -> str:
    explained = math.hypot(*(cost.error for cost in manifest.rounding_costs))
    of_classes = 0 if manifest.settings.decisions else found.class_logit_error
    if max(of_classes, found.box_log_error, found.centerness_error) > 3 * explained + 0.02:
        return (
            f"Rounding explains an error of only about {explained:.2g}: the integer head is not this checkpoint's, "
            "or these features are unlike those it was compiled for."
        )
    top = manifest.rounding_costs[0]
    remedies = [f"raise {top.option} from {top.bits}"] if top.bits < MOST_BITS.get(top.option, 0) else []
    remedies.append("give --calib more features" if manifest.calibration else "give --calib")
    return f"Rounding {top.tensor} costs most (an error of {top.error:.2g} by itself): {', or '.join(remedies)}."
