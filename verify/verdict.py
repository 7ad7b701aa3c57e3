"""The rules that turn measurements into pass, fail or unproven."""

import bisect
import math
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path

from hcompile.errors import InputError
from hcompile.settings import parse_share
from hcompile.verify.backends import TARGET_OF
from hcompile.verify.comparison import FLOAT, INTEGER
from hcompile.verify.report import Agreement, Check, HeadResult, Interval, Limit, SetReport
from hcompile.verify.tables import percentage

# The default --max-drop. Bytes in every layer of a whole detector cost more than they do in a head.
HEAD_DROP, NETWORK_DROP = 0.01, 0.05
MAP_TOLERANCE = 0.03  # features differ slightly between machines
MAP_ROUNDING = 0.00005  # of the figure that the table prints
BASELINE_ERROR_GROWTH = 1.5
LEAST_ERROR_LIMIT = 0.07  # what good 8-bit heads need, however small the allowed drop
USUAL_SPREAD = 2  # of logits; error limits grow with a head whose own are wider
CHANCE_DEVIATIONS = 3
LEAST_ALLOWANCE = 0.01
CLASS_ALLOWANCE = 20  # one class can hold a twentieth of the mAP and more
NETWORK_ALLOWANCE = 4 / 3  # the estimate runs higher on detectors that keep low scores
CHANNEL_ALLOWANCE = 3  # of a network's worst channel over the rest
DROP_STEPS = 1000  # a drop is advised in tenths of a percent
# What harms the float head and its compiled forms alike.
HEAD_SUSPECTS = "--activation, --stride, --letterbox, --box-units and the backbone"
NETWORK_SUSPECTS = "--decoder and the preprocessing: --resize, --channel-order, --pixel-scale, --mean and --deviation"


def estimated_drop_limit(max_drop: float) -> float:
    """The estimate is rough, so only one well beyond the allowed drop fails a head."""
    return max_drop + max(max_drop / 2, LEAST_ALLOWANCE)


def widening(spread: float | None) -> float:
    return max(1, (spread or 0) / USUAL_SPREAD)


def logit_error_limit(max_drop: float) -> float:
    """A head loses mAP about as the square of its error."""
    return max(math.sqrt(max_drop), LEAST_ERROR_LIMIT)


def agreement_floor(max_drop: float, gates: bool) -> float:
    """A logit at the edge flips a whole gate, where it would only nudge a score."""
    return max(1 - (2 if gates else 1) * logit_error_limit(max_drop), 0)


def agreement_limits(found: Agreement, spread: Agreement, max_drop: float, gates: bool = False) -> list[Limit]:
    """`spread` is the float head's agreement with its own mean."""
    limit, floor = logit_error_limit(max_drop), agreement_floor(max_drop, gates)

    def ceiling(measure: str, error: float | None, width: float | None, base: float) -> Limit:
        assert error is not None
        bound = base * widening(width)
        return Limit(measure, "ceiling", error, bound, error <= bound)

    def share(measure: str, value: float | None, count: float) -> list[Limit]:
        return [] if value is None else [Limit(measure, "floor", value, floor, _could_be(floor, value, count))]

    def drop(measure: str, value: float, allowance: float) -> Limit:
        bound = min(allowance * estimated_drop_limit(max_drop), 1)
        return Limit(measure, "ceiling", value, bound, value <= bound)

    estimated = []
    if found.drop_by_class:
        estimated.append(
            drop("estimated drop in mAP", found.estimated_drop or 0, NETWORK_ALLOWANCE if found.outputs else 1)
        )
        estimated.append(drop("worst class's estimated drop", max(found.drop_by_class), CLASS_ALLOWANCE))
    if found.outputs:
        relative, channel = (max(found.outputs, key=attrgetter(name)) for name in ("relative", "worst_channel"))
        return [
            *estimated,
            ceiling(f"{relative.name}'s relative error", relative.relative, None, limit),
            ceiling(f"{channel.name}'s worst channel's error", channel.worst_channel, None, CHANNEL_ALLOWANCE * limit),
            *share("detection agreement", found.detections, found.detection_count),
        ]
    of_logits = [
        ceiling("class-logit error", found.class_logit_error, spread.class_logit_error, limit),
        ceiling("worst class's error", max(found.error_by_class), max(spread.error_by_class), 2 * limit),
        ceiling("worst band's error", max(found.error_by_band), max(spread.error_by_band), 2 * limit),
    ]
    return [
        *estimated,
        *(share("agreement of positive gates", found.positive_decisions, found.positive_count) if gates else of_logits),
        ceiling("box-log error", found.box_log_error, spread.box_log_error, limit / 2),
        ceiling("centerness error", found.centerness_error, spread.centerness_error, limit),
        *share("detection agreement", found.detections, found.detection_count),
    ]


def _could_be(floor: float, share: float, count: float) -> bool:
    """Whether chance explains the shortfall, by Wilson's test: a handful of detections can well disagree."""
    return share >= floor - CHANCE_DEVIATIONS * math.sqrt(floor * (1 - floor) / count)


def least_max_drop(heads: Sequence[HeadResult], spread: Agreement, gates: bool, strict: bool) -> float | None:
    """With which none of `heads` fails, or if `strict`, is unproven. None if nothing below 100% would do."""

    def passes(step: int) -> bool:
        drop = step / DROP_STEPS
        limits = (agreement_limits(head.agreement, spread, drop, gates) for head in heads if head.agreement)
        intervals = (head.interval for head in heads if head.interval)
        kept = all(ruled_out(each) <= drop if strict else each.high >= -drop for each in intervals)
        return kept and all(limit.met for own in limits for limit in own)

    step = bisect.bisect_left(range(DROP_STEPS), True, key=passes)
    return step / DROP_STEPS if step < DROP_STEPS else None


def ruled_out(interval: Interval) -> float:
    """The smallest drop that lies beyond the interval, rounded up as it is printed."""
    return max(math.floor(-interval.low * DROP_STEPS) + 1, 0) / DROP_STEPS


def describe(limit: Limit) -> tuple[str, str]:
    """Its value and its bound."""
    form = "{:.3g}" if limit.measure.endswith("error") else "{:.1%}"
    return form.format(limit.value), form.format(limit.bound)


def agreement_check(name: str, limits: Sequence[Limit]) -> Check:
    title, sides = f"{name} agrees with float", {"ceiling": "above its limit of", "floor": "below its floor of"}
    if broken := [limit for limit in limits if not limit.met]:
        faults = (f"{each.measure} is {f', {sides[each.kind]} '.join(describe(each))}" for each in broken)
        return Check(title, "fail", f"{name} head: {'; '.join(faults)}")
    first = f"the {limits[0].measure} is {describe(limits[0])[0]}"
    return Check(title, "pass", f"{name} head: {first}, and every agreement limit is met")


def files_check(folder: Path, faults: Sequence[str]) -> Check:
    detail = "; ".join(faults) or f"{folder} and its checkpoint match the manifest's hashes"
    return Check("files are as compiled", "fail" if faults else "pass", detail)


def range_check(violations: Sequence[str], images: int) -> Check:
    return Check(
        "features are in range", "fail", f"{len(violations)} of {images} images are out of range: {violations[0]}"
    )


def map_check(
    name: str, interval: Interval, images: int, max_drop: float, passing: float | None, needed: tuple[float, float]
) -> Check:
    """`passing` is from `least_max_drop`, and `needed` from `scoring.images_needed`."""
    title, allowed = f"{name} keeps mAP", percent(max_drop)
    found = f"{name} head: mAP changes by {interval.change:+.2%} ({interval.low:+.2%} to {interval.high:+.2%})"
    if max_drop == 1:
        return Check(title, "unproven", f"{found}: no limit was set on the drop")
    if interval.high < -max_drop:
        return Check(title, "fail", f"{found}: a drop of more than {allowed}")
    if interval.low >= -max_drop:
        return Check(title, "pass", f"{found}: any drop is within {allowed}")
    detail = f"{found}: {images:,} images can neither show nor rule out a drop of {allowed}."
    if ruled_out(interval) < 1:
        detail += f" They rule out a drop of {percent(ruled_out(interval))} or more"
        detail += f", and would pass with --max-drop {percent(passing)}." if passing else "."
    if math.isfinite(needed[0]):
        either, without_drop = map(_rounded_up, needed)
        detail += f" About {either} images would settle it"
        detail += "." if either == without_drop else f", or {without_drop} if there is no real drop."
    return Check(title, "unproven", detail)


def _rounded_up(count: float) -> str:
    unit = 10 ** max(int(math.log10(count)) - 1, 0)
    return f"{math.ceil(count / unit) * unit:,}"


def unscored_check(labelled: bool, decoded: bool = True) -> Check:
    if not decoded:
        return Check("mAP is kept", "unproven", "there is no decoder, so mAP is not measured; compile with --decoder")
    if labelled:
        return Check("mAP is kept", "unproven", f"only the float head ran; add {INTEGER} or a target to --heads")
    return Check("mAP is kept", "unproven", "there are no labels, so mAP is not measured; give --annotations for that")


def parse_expected_map(value: float | str) -> float:
    """57.51 as the table prints it, 57.51% or 0.5751. A bare number below 1 is a fraction."""
    text = str(value).strip()
    try:
        return parse_share(text if text.endswith("%") or float(text) < 1 else f"{text}%", "--expect-map")
    except (ValueError, InputError):
        raise InputError(f"--expect-map must be an mAP such as 57.51, 57.51% or 0.5751, not {text!r}") from None


def expected_map_check(found: float | None, expected: float, suspects: str = HEAD_SUSPECTS) -> Check:
    def near(value: float) -> bool:
        return found is not None and abs(found - value) <= max(MAP_TOLERANCE * value, MAP_ROUNDING)

    title, detail = "float mAP is as expected", f"the float head's mAP is {percentage(found or 0)}%"
    if near(expected):
        return Check(title, "pass", f"{detail}, as expected")
    advice = f"check {suspects}"
    if meant := [each for each in (expected / 100, expected * 100) if found and near(each)]:
        advice = (
            f"a bare number is a fraction below 1 and a percentage from 1, so write --expect-map {percent(meant[0])}"
        )
    return Check(title, "fail", f"{detail}, not within {percent(MAP_TOLERANCE)} of {percent(expected)}: {advice}")


def baseline_check(now: dict[str, HeadResult], before: SetReport, max_drop: float) -> Check:
    """The float head is held to its old mAP. The others' mAP is too noisy for that, so they are held to their error."""
    changes, faults = [], []
    for name in (name for name in now if name in before.heads):
        new, old = now[name], before.heads[name]
        if name in TARGET_OF and INTEGER in now.keys() & before.heads and new.agreement == now[INTEGER].agreement:
            continue  # a target that equals the integer head has nothing to add
        if new.mAP is not None and old.mAP:
            changes.append(f"{name} mAP {percentage(old.mAP)}% -> {percentage(new.mAP)}%")
            if name == FLOAT and new.mAP < old.mAP * (1 - max(max_drop, MAP_TOLERANCE)):
                faults.append(changes[-1])
        if new.agreement and old.agreement:
            earlier = _errors(old.agreement)
            for measure, is_now in _errors(new.agreement).items():
                if is_now is None or (was := earlier.get(measure)) is None:
                    continue
                changes.append(f"{name} {measure} {was:.3g} -> {is_now:.3g}")
                if not is_now <= BASELINE_ERROR_GROWTH * was + 0.001:
                    faults.append(changes[-1])
    if not changes:
        return Check("baseline", "unproven", "the baseline has no figure that this run has too")
    if faults:
        return Check("baseline", "fail", f"worse than the baseline: {'; '.join(faults)}")
    return Check("baseline", "pass", f"no worse than the baseline: {'; '.join(changes)}")


def _errors(found: Agreement) -> dict[str, float | None]:
    fields = ("class_logit_error", "box_log_error", "score_error", "box_shift")
    by_output = {f"{each.name}'s relative error": each.relative for each in found.outputs}
    return {field.replace("_", " "): getattr(found, field) for field in fields} | by_output


def percent(share: float) -> str:
    return f"{share * 100:.4g}%"
