"""The decision circuit: a Heaviside gate for each class and location. Boxes and centerness leave only beside one."""

from contextlib import suppress

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import Builder, TooWide, distinct_steps, integers
from hcompile.compiler.ir.dataflow import users
from hcompile.compiler.ir.expression import SIGMOID, Expression, X
from hcompile.compiler.ir.fixed_point import Fixed, rescale, shift_to_fit
from hcompile.compiler.ir.floatgraph import (
    Activation,
    ComposedResample,
    FloatBuilder,
    FloatGraph,
    Normalize,
    UnroundedResample,
)
from hcompile.compiler.passes.fold import rewrite
from hcompile.compiler.passes.patterns import aligned_parts
from hcompile.settings import Settings

LOGIT_STEP = 2.0**-7  # of the threshold that follows centerness
LOGIT_REACH = 9  # a class that would need a higher logit never fires


def with_fewest_layers(graph: FloatGraph) -> FloatGraph:
    """Each rounding is a layer of gates. So pool from the input at once, and round after a subtraction."""
    if any(isinstance(op, Normalize) for op in graph.ops):
        return graph  # a norm takes so many layers that these would not count
    readers = users(graph.ops, graph.output_values)

    def rule(new: FloatBuilder, op: ir.Op, value: ir.Value) -> ir.Value | None:
        if not isinstance(op, ir.Resample):
            return None
        inner = new.ops[op.inputs[0]]
        if isinstance(inner, ir.Resample) and len(op.row_index) <= len(inner.row_index):
            op = _composed(inner, op)
        is_subtracted = all(each and ir.is_difference(each) and each.inputs[1] == value for each in readers[value])
        return new.add(UnroundedResample(**vars(op)) if is_subtracted else op, graph.labels[value])

    return rewrite(graph, rule)


def _composed(first: ir.Resample, second: ir.Resample) -> ir.Resample:
    axes = (
        (first.row_index, first.row_weight, second.row_index, second.row_weight),
        (first.column_index, first.column_weight, second.column_index, second.column_weight),
    )
    taps = []
    for inner_index, inner_weight, index, weight in axes:
        taps += [each.reshape(len(index), -1) for each in (inner_index[index], inner_weight[index] * weight[..., None])]
    return ComposedResample(first.inputs, *taps)


def with_decisions(head: FloatGraph, settings: Settings) -> FloatGraph:
    """The float head that the circuit is measured against."""
    if not settings.decisions:
        return head
    graph, bands = FloatBuilder(head.input), []
    graph.ops, graph.shapes, graph.labels = list(head.ops), list(head.shapes), list(head.labels)

    def add(op: ir.Op) -> ir.Value:
        return graph.add(op, "decision")

    for classes, boxes, centerness in zip(*(output.values for output in head.outputs.values()), strict=True):
        score = add(Activation((classes,), SIGMOID))
        if settings.decisions == "score":
            score = add(ir.Product((score, add(Activation((centerness,), SIGMOID)))))
        gates = add(Activation((score,), Expression("ge", (X, settings.decision_threshold), "Scalar")))
        count = add(ir.Dense((gates,), np.ones((1, head.shapes[classes].channels)), np.zeros(1)))
        fired = add(Activation((count,), Expression("sign", (X,))))
        bands.append((gates, *(add(ir.Product((x, fired))) for x in (boxes, centerness))))
    outputs = zip(head.outputs.items(), zip(*bands, strict=True), strict=True)
    return graph.finish({name: output._replace(values=values) for (name, output), values in outputs})


def with_gates(head: ir.Graph, settings: Settings) -> ir.Graph:
    """The integer head's decisions."""
    if not settings.decisions:
        return head
    if not settings.accumulator_bits:
        with suppress(TooWide):
            return _with_gates(head, settings, ir.NARROW_BITS)
    return _with_gates(head, settings, settings.accumulator_bits)


def _with_gates(head: ir.Graph, settings: Settings, accumulator_bits: int | None) -> ir.Graph:
    graph, bands = Builder(accumulator_bits), []
    for op, label in zip(head.ops, head.labels, strict=True):
        graph.label = label
        graph.add(op)
    for parts in aligned_parts(head):
        classes, boxes, centerness = parts.values()
        graph.label = f"{head.labels[classes.value]}/decision"
        logits, threshold = Fixed.plain(classes.value, classes.scale.astype(float)), settings.decision_threshold
        if settings.decisions == "logit":
            reach = graph.ranges[classes.value].magnitudes + 1
            least = np.ceil(_logit(threshold) / np.abs(logits.scale)).clip(-reach, reach)
            margin = graph.sum([(np.sign(logits.scale), logits.value)], -least)
        else:
            margin = _score_margin(graph, logits, centerness, threshold)
        gates, ones = _heaviside(graph, margin, 0), np.ones_like(classes.scale)
        fired = _heaviside(graph, graph.dense(gates, ones), 1)
        passed = (_where(graph, fired, part) for part in (boxes, centerness))
        bands.append((ir.Part(gates, ones), *passed))
    return graph.finish(dict(zip(head.outputs, zip(*bands, strict=True), strict=True)))


def _score_margin(graph: Builder, classes: Fixed, centerness: ir.Part, threshold: float) -> ir.Value:
    """sigmoid(class) * sigmoid(centerness) >= t where class >= logit(t / sigmoid(centerness))."""
    top = int(LOGIT_REACH / LOGIT_STEP)
    logits = rescale(graph, [classes], np.full_like(classes.scale, LOGIT_STEP), -top, top)
    levels = np.arange(top + 1, _logit(threshold) / LOGIT_STEP, -1)
    # A level serves from the centerness at which its logit is enough.
    shares = np.minimum(threshold * (1 + np.exp(-levels * LOGIT_STEP)), 1 - 1e-12)
    oriented = graph.sum([(np.sign(centerness.scale), centerness.value)])
    reach = graph.ranges[oriented].magnitude + 1
    starts = np.ceil(_logit(shares) / abs(float(centerness.scale))).clip(-reach, reach)
    starts, levels = distinct_steps(starts, levels)
    needed = graph.staircase(oriented, np.append(-reach - 1, starts), np.append(top + 1, levels))
    return graph.sum([(1, logits.value), (-1, needed)])


def _heaviside(graph: Builder, x: ir.Value, threshold: int) -> ir.Value:
    return graph.add(ir.Threshold((x,), 0, integers([threshold]), integers([1])))


def _where(graph: Builder, fired: ir.Value, part: ir.Part) -> ir.Part:
    """The part where `fired`, else 0. A clip rather than a product, which not every target has."""
    dropped = int(shift_to_fit(graph.ranges[part.value].magnitude, graph.sum_limit / 5))  # the sums below add four
    x = graph.requantize(part.value, dropped)
    low, high = np.minimum(graph.ranges[x].low, 0), np.maximum(graph.ranges[x].high, 0)
    lifted = graph.requantize(graph.sum([(1, x), (high - low, fired)], -high), 0, 0)
    passed = graph.sum([(1, lifted), (low, fired)])
    if graph.ranges[passed].magnitude >= ir.OUTPUT_LIMIT:
        passed = graph.requantize(passed, 0, int(low.min()), int(high.max()))  # changes nothing but the proof
    return ir.Part(passed, np.asarray(part.scale * 2**dropped))


def _logit(share: np.ndarray | float) -> np.ndarray:
    return np.log(share) - np.log1p(-share)
