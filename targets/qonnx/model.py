"""A threshold graph as one QONNX model, whose only nonlinear steps are MultiThreshold, its tables and Mul."""

from dataclasses import replace
from functools import reduce

import numpy as np
import onnx
from onnx import helper

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import exact_type, prove, reachable_steps
from hcompile.targets.integer_io import output_ports
from hcompile.targets.qonnx.tensors import DOMAIN, F32, I64, Tensor, Tensors

OPSET, IR_VERSION = 13, 7
MOST_STEPS = 511  # a Requantize with more is found digit by digit
MOST_DIGIT = 63


def build_model(graph: ir.Graph) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(DOMAIN, 1)]
    body = Emitter(graph).tensors.graph
    return helper.make_model(body, opset_imports=opsets, ir_version=IR_VERSION, producer_name="hcompile")


def digits(steps: int) -> list[tuple[int, int]]:
    """Place values and largest digits, such that taking each greedily in turn reaches exactly 0..steps."""
    if steps <= MOST_STEPS:
        return [(1, steps)]
    place = (steps + 1) // (MOST_DIGIT + 1)
    return [(place, MOST_DIGIT), *digits(steps - place * MOST_DIGIT)]


class Emitter:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self.ranges, self.tensors = graph, prove(graph), Tensors()
        self.values: list[Tensor] = []
        for value, proven in enumerate(self.ranges):
            self.tensors.scope = f"v{value}"
            self.values.append(replace(self.emit(value), bounds=(proven.low, proven.high)))
        for name, output in output_ports(graph).items():
            self.tensors.output(name, self.values[output.value])

    def emit(self, value: ir.Value) -> Tensor:
        tensors, op, result = self.tensors, self.graph.ops[value], self.ranges[value]
        shape, bounds = (1, *(result.grid or (1, 1)), result.channels), (result.low, result.high)
        if not op.inputs:
            return tensors.input(op.name if isinstance(op, ir.Input) else "exponent", shape, bounds)
        inputs = [tensors.cast(self.values[source], self.container(value)) for source in op.inputs]
        x = inputs[0]
        match op:
            case ir.Dense():
                weight = tensors.constant(op.weight.T, x.container)
                sums = tensors.node("MatMul", [x, weight], (result.low - op.bias, result.high - op.bias), shape)
                return tensors.affine(sums, bias=op.bias)
            case ir.Resample():
                rows = self.along(self.transpose(x, "NHWC", "NWCH"), op.row_index, op.row_weight, "NWCH")
                columns = self.along(self.transpose(rows, "NWCH", "NHCW"), op.column_index, op.column_weight, "NHCW")
                return tensors.node("Transpose", [columns], bounds, shape, perm=[0, 1, 3, 2])
            case ir.Sum():
                terms = [tensors.affine(term, gain) for term, gain in zip(inputs, op.gains, strict=True)]
                return tensors.affine(reduce(tensors.add, terms), bias=op.bias)
            case ir.Threshold():
                return self.threshold(x, *reachable_steps(op, self.ranges[op.inputs[0]]), value)
            case ir.Requantize():
                return self.requantize(x, op, value)
            case ir.Product():
                return tensors.multiply(x, inputs[1], bounds)
            case ir.Select() if op.is_slice:
                limits = [tensors.constant([each], I64) for each in (op.channels[0], op.channels[-1] + 1, 3)]
                return tensors.node("Slice", [x, *limits], bounds, shape)
            case ir.Select():
                return tensors.node("Gather", [x, tensors.constant(op.channels, I64)], bounds, shape, axis=3)
            case ir.Concat():
                if any(other.datatype != x.datatype for other in inputs):
                    x = tensors.widened(x)  # qonnx infers a Concat's datatype from its first input alone
                return tensors.node("Concat", [x, *inputs[1:]], bounds, shape, axis=3)
        raise TypeError(f"there is no QONNX rule for {type(op).__name__}")

    def container(self, value: ir.Value) -> np.dtype:
        """float32, which FINN expects, wherever it gives the exact outputs."""
        op, result = self.graph.ops[value], self.ranges[value]
        sources = [self.ranges[source] for source in op.inputs]
        operands = max(source.magnitude for source in sources)
        if isinstance(op, ir.Requantize):
            # Rounding keeps order, so an input past float32's integers still passes every threshold within them.
            low, high = int(result.low.min()), int(result.high.max())
            return exact_type(max(op.half - (low << op.shift), high << op.shift, (high - low) << op.shift))
        if isinstance(op, ir.Threshold):
            return exact_type(operands)
        only_grows = isinstance(op, ir.Product) or (
            isinstance(op, ir.Dense) and min(op.weight.min(), op.bias.min(), sources[0].low.min()) >= 0
        )
        if only_grows and self.is_clipped_in_float32(value):
            return exact_type(operands)
        return exact_type(max(operands, result.reach))

    def is_clipped_in_float32(self, value: ir.Value) -> bool:
        return all(
            isinstance(op, ir.Requantize) and self.container(reader) == F32
            for reader, op in enumerate(self.graph.ops)
            if value in op.inputs
        )

    def transpose(self, x: Tensor, before: str, after: str) -> Tensor:
        order = [before.index(axis) for axis in after]
        shape = tuple(x.shape[axis] for axis in order)
        return self.tensors.node("Transpose", [x], x.bounds, shape, layout=list(after), perm=order)

    def along(self, x: Tensor, index: np.ndarray, weight: np.ndarray, layout: str) -> Tensor:
        """Taps over the last axis."""
        matrix = ir.tap_matrix(index, weight, x.shape[-1])
        ends = np.stack([matrix * x.bounds[0].min(), matrix * x.bounds[1].max()])
        bounds = ends.min(axis=0).sum(axis=1), ends.max(axis=0).sum(axis=1)
        inputs = [x, self.tensors.constant(matrix.T, x.container)]
        return self.tensors.node("MatMul", inputs, bounds, (*x.shape[:-1], len(matrix)), layout=list(layout))

    def threshold(self, x: Tensor, thresholds: np.ndarray, levels: np.ndarray, value: ir.Value) -> Tensor:
        tensors, container = self.tensors, exact_type(self.ranges[value].reach)
        if not thresholds.size:
            return tensors.affine(tensors.cast(tensors.affine(x, 0), container), bias=levels[0])
        count, steps = tensors.count_reached(x, thresholds), np.diff(levels)
        if (steps == steps[0]).all():
            return tensors.affine(tensors.cast(count, container), steps[0], levels[0])
        inputs = [tensors.constant(levels, container), tensors.cast(count, I64)]
        return tensors.node("Gather", inputs, (levels.min(keepdims=True), levels.max(keepdims=True)), x.shape)

    def requantize(self, x: Tensor, op: ir.Requantize, value: ir.Value) -> Tensor:
        tensors, result = self.tensors, self.ranges[value]
        low, high = int(result.low.min()), int(result.high.max())
        if low == high:
            return tensors.affine(x, 0, low)
        places, parts = digits(high - low), []
        for place, largest in places:
            thresholds = ((low + place * np.arange(1, largest + 1)) << op.shift) - op.half
            if len(places) == 1 and abs(low) <= ir.FLOAT32_LIMIT:  # out_bias is a float32 attribute
                return tensors.count_reached(x, thresholds, low)
            digit = tensors.count_reached(x, thresholds)
            parts.append(tensors.affine(digit, place))
            if len(parts) < len(places):
                x = tensors.add(x, tensors.affine(digit, -place << op.shift))
        return tensors.affine(reduce(tensors.add, parts), bias=low)
