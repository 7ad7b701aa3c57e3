"""The decision circuit: a Heaviside gate for each class and location. Boxes and centerness leave only beside one."""

from collections.abc import Sequence

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import Builder, integers
from hcompile.compiler.ir.floatgraph import Activation, FloatBand, FloatBuilder, FloatGraph
from hcompile.quantize.fixed import Fixed, rescale
from hcompile.settings import Settings

LOGIT_STEP = 2.0**-7  # of the threshold that follows centerness
LOGIT_REACH = 9  # a class that would need a higher logit never fires


def with_decisions(head: FloatGraph, settings: Settings) -> FloatGraph:
    """The float head that the circuit is measured against."""
    if not settings.decisions:
        return head
    graph, bands = FloatBuilder(head.input), []
    graph.ops, graph.labels = list(head.ops), list(head.labels)

    def add(op: ir.Op) -> ir.Value:
        return graph.add(op, "decision")

    for band in head.bands:
        classes, boxes, centerness = band.outputs
        score = add(Activation((classes,), torch.sigmoid))
        if settings.decisions == "score":
            score = add(ir.Product((score, add(Activation((centerness,), torch.sigmoid)))))
        gates = add(Activation((score,), lambda x: (x >= settings.decision_threshold).to(x.dtype)))
        count = add(ir.Dense((gates,), np.ones((1, head.class_count)), np.zeros(1)))
        fired = add(Activation((count,), torch.sign))
        bands.append(FloatBand(band.reduction, (gates, *(add(ir.Product((x, fired))) for x in (boxes, centerness)))))
    return graph.finish(bands)


def from_the_input(head: FloatGraph, op: ir.Resample) -> ir.Resample:
    """Pooling what is pooled already, as one wider pooling."""
    inner = head.ops[op.inputs[0]]
    if not isinstance(inner, ir.Resample) or len(op.row_index) > len(inner.row_index):
        return op
    inner, taps = from_the_input(head, inner), []
    axes = (
        (op.row_index, op.row_weight, inner.row_index, inner.row_weight),
        (op.column_index, op.column_weight, inner.column_index, inner.column_weight),
    )
    for index, weight, inner_index, inner_weight in axes:
        taps += [each.reshape(len(index), -1) for each in (inner_index[index], inner_weight[index] * weight[..., None])]
    return ir.Resample(inner.inputs, *taps)


def gated_outputs(graph: Builder, classes: Fixed, outputs: Sequence[ir.Output], settings: Settings) -> list[ir.Output]:
    """`classes` is the first output before it was scaled, which saves a layer."""
    _, boxes, centerness = outputs
    scale, threshold = np.where(classes.scale, classes.scale, 1e-30), settings.decision_threshold
    if settings.decisions == "logit":
        reach = graph.ranges[classes.value].magnitudes + 1
        least = np.ceil((_logit(threshold) - classes.offset) / np.abs(scale)).clip(-reach, reach)
        margin = graph.sum([(np.sign(scale), classes.value)], -least)
    else:
        margin = _score_margin(graph, classes, centerness, threshold)
    gates = _heaviside(graph, margin, 0)
    fired = _heaviside(graph, graph.dense(gates, np.ones(len(scale))), 1)
    passed = [output._replace(value=_where(graph, fired, output.value)) for output in (boxes, centerness)]
    return [ir.Output(gates, np.ones(len(scale), np.float32)), *passed]


def _score_margin(graph: Builder, classes: Fixed, centerness: ir.Output, threshold: float) -> ir.Value:
    """sigmoid(class) * sigmoid(centerness) >= t where class >= logit(t / sigmoid(centerness))."""
    top = int(LOGIT_REACH / LOGIT_STEP)
    logits = rescale(graph, [classes], np.full_like(classes.scale, LOGIT_STEP), -top, top)
    levels = np.arange(top + 1, _logit(threshold) / LOGIT_STEP, -1)
    # A level serves from the centerness at which its logit is enough.
    shares = np.minimum(threshold * (1 + np.exp(-levels * LOGIT_STEP)), 1 - 1e-12)
    oriented = graph.sum([(np.sign(centerness.scale), centerness.value)])
    reach = graph.ranges[oriented].magnitude + 1
    starts = np.ceil(_logit(shares) / abs(float(centerness.scale[0]))).clip(-reach, reach)
    last = np.append(np.diff(starts) > 0, True)
    needed = graph.staircase(oriented, np.append(-reach - 1, starts[last]), np.append(top + 1, levels[last]))
    return graph.sum([(1, logits.value), (-1, needed)])


def _heaviside(graph: Builder, x: ir.Value, threshold: int) -> ir.Value:
    return graph.add(ir.Threshold((x,), 0, integers([threshold]), integers([1])))


def _where(graph: Builder, fired: ir.Value, x: ir.Value) -> ir.Value:
    """x where `fired`, else 0. A clip rather than a product, which not every target has."""
    low, high = np.minimum(graph.ranges[x].low, 0), np.maximum(graph.ranges[x].high, 0)
    lifted = graph.requantize(graph.sum([(1, x), (high - low, fired)], -high), 0, 0)
    return graph.requantize(graph.sum([(1, lifted), (low, fired)]), 0, int(low.min()), int(high.max()))


def _logit(share: np.ndarray | float) -> np.ndarray:
    return np.log(share) - np.log1p(-share)
