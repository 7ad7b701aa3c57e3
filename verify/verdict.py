"""The rules that turn measurements into pass, fail or unproven."""

import math
from collections.abc import Sequence

from hcompile.settings import RoundingCost
from hcompile.verify.comparison import FLOAT
from hcompile.verify.report import Agreement, Check, HeadResult, Interval, SetReport

EXPECTED_MAP_TOLERANCE = 0.03  # features differ slightly between machines
BASELINE_ERROR_GROWTH = 1.5
USUAL_SPREAD = 2  # of logits; error limits grow with a head whose own are wider


def logit_error_limit(max_drop: float) -> float:
    return 0.05 + 5 * max_drop


def detection_agreement_floor(max_drop: float) -> float:
    return max(0.93 - 3 * max_drop, 0)


def agreement_check(name: str, found: Agreement, spread: Agreement, max_drop: float) -> Check:
    """`spread` is the float head's agreement with its own mean."""
    limit = logit_error_limit(max_drop)
    errors = {
        "class-logit error": (found.class_logit_error, spread.class_logit_error, limit),
        "worst class's logit error": (found.worst_class_error, spread.worst_class_error, 3 * limit),
        "box-log error": (found.box_log_error, spread.box_log_error, limit / 2),
        "centerness error": (found.centerness_error, spread.centerness_error, limit),
    }
    faults = [
        f"{what} is {error:.3g}, above {allowed:.3g}"
        for what, (error, width, base) in errors.items()
        if not error <= (allowed := base * max(1, width / USUAL_SPREAD))
    ]
    floor = detection_agreement_floor(max_drop)
    # A handful of detections can disagree by chance, so few positives leave this to the errors.
    if found.detections is not None and found.detections < floor and found.float_positives >= 20:
        faults.append(f"detection agreement is {found.detections:.1%}, below {floor:.0%}")
    if faults:
        return Check(f"{name} agrees with float", "fail", f"{name} head: {'; '.join(faults)}")
    detail = f"{name} head: class-logit error {found.class_logit_error:.3g}, and every agreement limit is met"
    return Check(f"{name} agrees with float", "pass", detail)


def map_check(name: str, interval: Interval | None, images: int, max_drop: float) -> Check:
    title = f"{name} keeps mAP"
    if interval is None:
        return Check(
            title, "unproven", "the float head's mAP is 0, so there is nothing to keep; check the labels and settings"
        )
    found = f"{name} head: mAP changes by {interval.change:+.2%} ({interval.low:+.2%} to {interval.high:+.2%})"
    if interval.high < -max_drop:
        return Check(title, "fail", f"{found}: a drop of more than {percent(max_drop)}")
    if interval.low >= -max_drop:
        return Check(title, "pass", f"{found}: any drop is within {percent(max_drop)}")
    detail = f"{found}: {images} images can neither show nor rule out a drop of {percent(max_drop)}"
    if max_drop:
        # The interval narrows with the square root of the images; the 2 gives good odds that it then clears the limit.
        needed = max(2 * images * ((interval.high - interval.low) / 2 / max_drop) ** 2, 2 * images)
        detail += f"; if there is no real drop, about {round(needed, 1 - int(math.log10(needed))):,.0f} would settle it"
    return Check(title, "unproven", detail)


def unlabelled_check(images: int) -> Check:
    return Check("mAP", "unproven", f"there are no labels, so these {images} images test exactness and agreement only")


def expected_map_check(found: float | None, expected: float) -> Check:
    title = "float mAP is as expected"
    if found is not None and abs(found - expected) <= EXPECTED_MAP_TOLERANCE * expected:
        return Check(title, "pass", f"the float head's mAP is {found:.4f}, as expected")
    return Check(
        title,
        "fail",
        f"the float head's mAP is {found or 0:.4f}, not within {percent(EXPECTED_MAP_TOLERANCE)} of {expected:.4f}: "
        "check --activation, --stride, --letterbox, --box-units and the backbone",
    )


def baseline_check(now: dict[str, HeadResult], before: SetReport, max_drop: float) -> Check:
    """The float head is held to its old mAP. The others' mAP is too noisy for that, so they are held to their error."""
    changes, faults = [], []
    for name in (name for name in now if name in before.heads):
        new, old = now[name], before.heads[name]
        if new.mAP is not None and old.mAP:
            changes.append(f"{name} mAP {old.mAP:.4f} -> {new.mAP:.4f}")
            if name == FLOAT and new.mAP < old.mAP * (1 - max_drop):
                faults.append(changes[-1])
        if new.agreement and old.agreement:
            was, is_now = old.agreement.class_logit_error, new.agreement.class_logit_error
            changes.append(f"{name} class-logit error {was:.3g} -> {is_now:.3g}")
            if is_now > BASELINE_ERROR_GROWTH * was + 0.001:
                faults.append(changes[-1])
    if faults:
        return Check("baseline", "fail", f"worse than the baseline: {'; '.join(faults)}")
    return Check("baseline", "pass", f"no worse than the baseline: {'; '.join(changes)}")


def explain_loss(
    result: HeadResult,
    reference: HeadResult,
    class_names: Sequence[str],
    costs: Sequence[RoundingCost],
    calibrated: bool,
) -> list[str]:
    notes = []
    found = result.agreement
    if found and costs:
        explained = math.hypot(*(cost.error for cost in costs))
        top = costs[0]
        if max(found.class_logit_error, found.box_log_error, found.centerness_error) > 3 * explained + 0.02:
            notes.append(
                f"Rounding explains an error of only about {explained:.2g}: the integer head is not this checkpoint's, "
                "or these features are unlike those it was compiled for."
            )
        else:
            remedy = f"raise {top.option} from {top.bits}" + ("" if calibrated else ", or give --calib")
            notes.append(f"Rounding {top.tensor} costs most (an error of {top.error:.2g} by itself): {remedy}.")
    if result.class_AP and reference.class_AP:
        pairs = zip(class_names, reference.class_AP, result.class_AP, strict=True)
        losses = sorted(
            (new - old, name, old, new) for name, old, new in pairs if old and new is not None and new < old
        )
        if losses:
            listed = ", ".join(f"{name} ({old:.3f} -> {new:.3f})" for _, name, old, new in losses[:5])
            notes.append(f"Classes that lost most AP: {listed}.")
    return notes


def percent(share: float) -> str:
    return f"{share * 100:.4g}%"
