"""Says where a loss of accuracy comes from, and what would mend it."""

import math
from collections.abc import Sequence

from hcompile.runtime.artifact import Manifest
from hcompile.verify.backends import is_inexact
from hcompile.verify.report import HeadResult
from hcompile.verify.verdict import percent

CLASSES_NAMED = 5
USUAL_BITS, MOST_BITS = 8, {"--weight-bits": 8, "--activation-bits": 16}
NOTABLE = 1 / 3  # of the costliest rounding's error


def explain_cause(name: str, result: HeadResult, manifest: Manifest, accepting: float | None) -> list[str]:
    """For a head that is as it was compiled. `accepting` is the least --max-drop with which it would not fail."""
    accept = [f"To accept the loss instead, give --max-drop {percent(accepting)}."] if accepting else []
    if is_inexact(name):
        return [
            f"The {name} target rounds in its own way; --target onnx-int8 gives the integer head's outputs.",
            *accept,
        ]
    if manifest.outputs and manifest.settings.weight_bits < USUAL_BITS:
        return [f"Compile it again, and raise --weight-bits from {manifest.settings.weight_bits} to 8.", *accept]
    return [_likely_cause(result, manifest), *accept] if manifest.rounding_costs else accept


def _likely_cause(result: HeadResult, manifest: Manifest) -> str:
    found, costs, settings = result.agreement, manifest.rounding_costs, manifest.settings
    assert found
    # Gates that flip make class errors that say nothing of their cause.
    errors = 0 if settings.decisions else found.class_logit_error, found.box_log_error, found.centerness_error
    error = max(each or 0 for each in errors)
    compiled, rounded = max(manifest.errors.values(), default=math.inf), math.hypot(*(cost.error for cost in costs))
    notable = {cost.option: cost.bits for cost in costs[::-1] if cost.error >= NOTABLE * costs[0].error}
    narrow = {option: bits for option, bits in notable.items() if bits < USUAL_BITS} or notable
    remedies = [f"raise {x} from {bits} to {MOST_BITS[x]}" for x, bits in narrow.items() if bits < MOST_BITS.get(x, 0)]
    cause = f"Rounding {costs[0].tensor} costs most (an error of {costs[0].error:.2g} by itself)"
    if error > 3 * compiled + 0.02:
        cause = f"The error is {error:.2g} on these features and was {compiled:.2g} while compiling, on unlike ones"
        remedies = ["give --calib the features of other images like these"]
    elif settings.accumulator_bits and (error > 1.5 * rounded or not remedies):
        cause = f"With sums of {settings.accumulator_bits} bits the error is {error:.2g}, against {rounded:.2g} without"
        remedies = ["leave out --accumulator-bits", *(remedies if min(narrow.values()) < USUAL_BITS else ())]
    elif not (remedies or manifest.calibration):
        remedies = ["give --calib"]
    return f"{cause}. Compile the checkpoint again, and {' and '.join(remedies)}." if remedies else f"{cause}."


def name_classes(result: HeadResult, reference: HeadResult, class_names: Sequence[str]) -> list[str]:
    assert result.agreement
    notes = []
    pairs = zip(class_names, reference.class_AP or (), result.class_AP or (), strict=False)
    if losses := sorted(
        (new - old, name, old, new) for name, old, new in pairs if old and new is not None and new < old
    ):
        listed = ", ".join(f"{name} ({old:.1%} -> {new:.1%})" for _, name, old, new in losses[:CLASSES_NAMED])
        notes.append(f"Classes that lost most AP: {listed}.")
    drops = sorted(zip(result.agreement.drop_by_class, class_names, strict=True), reverse=True)
    listed = ", ".join(f"{name} ({drop:.1%})" for drop, name in drops[:CLASSES_NAMED] if drop)
    return [*notes, f"Classes with the largest estimated drop: {listed}."] if listed else notes
