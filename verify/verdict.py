"""The rules that turn measurements into pass, fail or unproven."""

import math
from collections.abc import Sequence
from pathlib import Path

from hcompile.verify.backends import TARGET_OF
from hcompile.verify.comparison import FLOAT, INTEGER
from hcompile.verify.report import Agreement, Check, HeadResult, Interval, Limit, SetReport

MAP_TOLERANCE = 0.03  # features differ slightly between machines
BASELINE_ERROR_GROWTH = 1.5
LEAST_ERROR_LIMIT = 0.07  # what good 8-bit heads need, however small the allowed drop
USUAL_SPREAD = 2  # of logits; error limits grow with a head whose own are wider
CHANCE_DEVIATIONS = 3


def logit_error_limit(max_drop: float) -> float:
    """A head loses mAP about as the square of its error."""
    return max(math.sqrt(max_drop), LEAST_ERROR_LIMIT)


def agreement_floor(max_drop: float, gates: bool) -> float:
    """A logit at the edge flips a whole gate, where it would only nudge a score."""
    return max(1 - (2 if gates else 1) * logit_error_limit(max_drop), 0)


def agreement_limits(found: Agreement, spread: Agreement, max_drop: float, gates: bool = False) -> list[Limit]:
    """`spread` is the float head's agreement with its own mean."""
    limit, floor = logit_error_limit(max_drop), agreement_floor(max_drop, gates)

    def ceiling(measure: str, error: float, width: float, base: float) -> Limit:
        bound = base * max(1, width / USUAL_SPREAD)
        return Limit(measure, "ceiling", error, bound, error <= bound)

    def share(measure: str, value: float | None, count: float) -> list[Limit]:
        return [] if value is None else [Limit(measure, "floor", value, floor, _could_be(floor, value, count))]

    of_logits = [
        ceiling("class-logit error", found.class_logit_error, spread.class_logit_error, limit),
        ceiling("worst class's error", max(found.error_by_class), max(spread.error_by_class), 2 * limit),
        ceiling("worst band's error", max(found.error_by_band), max(spread.error_by_band), 2 * limit),
    ]
    return [
        *(share("agreement of positive gates", found.positive_decisions, found.positive_count) if gates else of_logits),
        ceiling("box-log error", found.box_log_error, spread.box_log_error, limit / 2),
        ceiling("centerness error", found.centerness_error, spread.centerness_error, limit),
        *share("detection agreement", found.detections, found.detection_count),
    ]


def _could_be(floor: float, share: float, count: float) -> bool:
    """Whether chance explains the shortfall, by Wilson's test: a handful of detections can well disagree."""
    return share >= floor - CHANCE_DEVIATIONS * math.sqrt(floor * (1 - floor) / count)


def describe(limit: Limit) -> tuple[str, str]:
    """Its value and its bound."""
    form = "{:.3g}" if limit.kind == "ceiling" else "{:.1%}"
    return form.format(limit.value), form.format(limit.bound)


def agreement_check(name: str, limits: Sequence[Limit]) -> Check:
    title, sides = f"{name} agrees with float", {"ceiling": "above", "floor": "below"}
    if broken := [limit for limit in limits if not limit.met]:
        faults = (f"{each.measure} is {f', {sides[each.kind]} '.join(describe(each))}" for each in broken)
        return Check(title, "fail", f"{name} head: {'; '.join(faults)}")
    first = f"{limits[0].measure} is {describe(limits[0])[0]}"
    return Check(title, "pass", f"{name} head: {first}, and every agreement limit is met")


def files_check(folder: Path, faults: Sequence[str]) -> Check:
    detail = "; ".join(faults) or f"{folder} and its checkpoint match the manifest's hashes"
    return Check("files are as compiled", "fail" if faults else "pass", detail)


def range_check(violations: Sequence[str], images: int) -> Check:
    return Check(
        "features are in range", "fail", f"{len(violations)} of {images} images are out of range: {violations[0]}"
    )


def map_check(name: str, interval: Interval | None, images: int, max_drop: float) -> Check:
    title = f"{name} keeps mAP"
    if interval is None:
        return Check(
            title, "unproven", "the float head's mAP is 0, so there is nothing to keep; check the labels and settings"
        )
    found = f"{name} head: mAP changes by {interval.change:+.2%} ({interval.low:+.2%} to {interval.high:+.2%})"
    if max_drop == 1:
        return Check(title, "unproven", f"{found}: no limit was set on the drop")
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


def unscored_check(labelled: bool) -> Check:
    why = "only the float head ran" if labelled else "there are no labels, so only exactness and agreement are tested"
    return Check("mAP is kept", "unproven", why)


def expected_map_check(found: float | None, expected: float) -> Check:
    title = "float mAP is as expected"
    if found is not None and abs(found - expected) <= MAP_TOLERANCE * expected:
        return Check(title, "pass", f"the float head's mAP is {found:.4f}, as expected")
    return Check(
        title,
        "fail",
        f"the float head's mAP is {found or 0:.4f}, not within {percent(MAP_TOLERANCE)} of {expected:.4f}: "
        "check --activation, --stride, --letterbox, --box-units and the backbone",
    )


def baseline_check(now: dict[str, HeadResult], before: SetReport, max_drop: float) -> Check:
    """The float head is held to its old mAP. The others' mAP is too noisy for that, so they are held to their error."""
    changes, faults = [], []
    for name in (name for name in now if name in before.heads):
        new, old = now[name], before.heads[name]
        if name in TARGET_OF and INTEGER in now.keys() & before.heads and new.agreement == now[INTEGER].agreement:
            continue  # a target that equals the integer head has nothing to add
        if new.mAP is not None and old.mAP:
            changes.append(f"{name} mAP {old.mAP:.4f} -> {new.mAP:.4f}")
            if name == FLOAT and new.mAP < old.mAP * (1 - max(max_drop, MAP_TOLERANCE)):
                faults.append(changes[-1])
        if new.agreement and old.agreement:
            for field in ("class_logit_error", "box_log_error"):
                was, is_now = getattr(old.agreement, field), getattr(new.agreement, field)
                changes.append(f"{name} {field.replace('_', ' ')} {was:.3g} -> {is_now:.3g}")
                if not is_now <= BASELINE_ERROR_GROWTH * was + 0.001:
                    faults.append(changes[-1])
    if not changes:
        return Check("baseline", "unproven", "the baseline has no figure that this run has too")
    if faults:
        return Check("baseline", "fail", f"worse than the baseline: {'; '.join(faults)}")
    return Check("baseline", "pass", f"no worse than the baseline: {'; '.join(changes)}")


def percent(share: float) -> str:
    return f"{share * 100:.4g}%"
