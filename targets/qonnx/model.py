"""A threshold graph as one QONNX model, in nodes for which FINN has hardware layers."""

from dataclasses import replace
from functools import reduce
from itertools import product

import numpy as np
import onnx

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import exact_type, prove, reachable_steps, signed_bits
from hcompile.targets.integer_io import input_ports, output_ports
from hcompile.targets.qonnx.tensors import F32, Tensor, Tensors

# FINN takes a wider MultiThreshold with nearly even steps for a rounding, and clips that at its datatype's ends.
MOST_BITS = 8
MOST_STEPS, MOST_DIGIT = 2**MOST_BITS - 1, 63


def build_model(graph: ir.Graph) -> onnx.ModelProto:
    return Lowering(graph).run()


def digits(steps: int) -> list[tuple[int, int]]:
    """Place values and largest digits, such that taking each greedily in turn reaches exactly 0..steps."""
    if steps <= MOST_STEPS:
        return [(1, steps)]
    place = (steps + 1) // (MOST_DIGIT + 1)
    return [(place, MOST_DIGIT), *digits(steps - place * MOST_DIGIT)]


def _equal_steps(thresholds: np.ndarray, steps: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Heights, each with the thresholds at which it is added: one group for each sign and bit of the steps."""
    unit, groups = int(np.gcd.reduce(steps)), []
    for sign, bit in product((1, -1), range(int(np.abs(steps).max()).bit_length())):
        chosen = thresholds[(sign * steps // unit).clip(0) >> bit & 1 == 1]
        groups += [(sign * unit << bit, chosen[k : k + MOST_STEPS]) for k in range(0, len(chosen), MOST_STEPS)]
    return groups


class Lowering:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self.ranges, self.tensors = graph, prove(graph), Tensors()
        self.inputs: list[Tensor] = []
        self.values: dict[ir.Value, Tensor] = {}

    def run(self) -> onnx.ModelProto:
        tensors = self.tensors
        for value, proven in enumerate(self.ranges):
            tensors.builder.scope = f"_v{value}"  # no port's name begins so
            made = self.values.get(value) or self.lower(value)
            self.values[value] = replace(made, bounds=(proven.low, proven.high))
        ports = output_ports(self.graph).items()
        outputs = [tensors.copy(tensors.cast(self.values[part.value], F32), name) for name, part in ports]
        return tensors.model(self.inputs, outputs)

    def lower(self, value: ir.Value) -> Tensor:
        tensors, op, result = self.tensors, self.graph.ops[value], self.ranges[value]
        shape, bounds = (1, *(result.grid or (1, 1)), result.channels), (result.low, result.high)
        if not op.inputs:
            self.inputs.append(Tensor(input_ports(self.graph)[value], shape, F32, bounds))
            return tensors.copy(self.inputs[-1])  # FINN forks only its first input, and leaves a first Transpose out
        inputs = [tensors.cast(self.values[source], self.container(value)) for source in op.inputs]
        x = inputs[0]
        match op:
            case ir.Threshold() | ir.Requantize() if result.low.min() == result.high.max():
                always = tensors.count_reached(x, x.bounds[0].min(keepdims=True))
                return tensors.affine(tensors.cast(always, exact_type(result.magnitude + 1)), bias=result.low - 1)
            case ir.Dense():
                sums = tensors.matmul(x, op.weight, (result.low - op.bias, result.high - op.bias))
                return tensors.affine(sums, bias=op.bias)
            case ir.Resample():
                rows = self.along(tensors.transpose(x, "NWCH"), op.row_index, op.row_weight)
                columns = self.along(tensors.transpose(rows, "NHCW"), op.column_index, op.column_weight)
                return tensors.transpose(replace(columns, bounds=bounds), "NHWC")
            case ir.Sum():
                terms = [self.term(term, gain) for term, gain in zip(inputs, op.gains, strict=True)]
                return tensors.affine(reduce(tensors.add, terms), bias=op.bias)
            case ir.Threshold():
                return self.threshold(x, *reachable_steps(op, self.ranges[op.inputs[0]]))
            case ir.Requantize():
                return self.requantize(x, op, *result.bounds)
            case ir.Product():
                return tensors.multiply(x, inputs[1], bounds)
            case ir.Select() if value in (parts := self.partition(op.inputs[0])):
                self.values |= zip(parts, tensors.split(x, [self.ranges[k].channels for k in parts]), strict=True)
                return self.values[value]
            case ir.Select():
                return tensors.matmul(x, np.equal.outer(op.channels, np.arange(x.shape[3])).astype(int), bounds)
            case ir.Concat():
                if any(other.datatype != x.datatype for other in inputs):
                    x = tensors.widened(x)  # qonnx infers a Concat's datatype from its first input alone
                return tensors.node("Concat", [x, *inputs[1:]], replace(x, shape=shape, bounds=bounds), axis=3)
        raise TypeError(f"there is no QONNX rule for {type(op).__name__}")

    def container(self, value: ir.Value) -> np.dtype:
        """float32, which FINN expects, wherever it holds every integer on the way."""
        op, result = self.graph.ops[value], self.ranges[value]
        largest = max(result.reach, *(self.ranges[source].magnitude for source in op.inputs))
        if isinstance(op, ir.Requantize):  # its thresholds, and what its digits take away
            largest = max(largest, max(result.magnitude + 1, int(result.high.max() - result.low.min())) << op.shift)
        return exact_type(largest)

    def partition(self, source: ir.Value) -> list[ir.Value]:
        """Slices that take every channel of `source` once, if there are such. A Split must give all that it takes."""
        slices = {
            int(op.channels[0]): value
            for value, op in enumerate(self.graph.ops)
            if isinstance(op, ir.Select) and op.is_slice and op.inputs[0] == source
        }
        parts, taken = [], 0
        while taken in slices:
            parts.append(slices[taken])
            taken += self.ranges[parts[-1]].channels
        return parts if taken == self.ranges[source].channels and len(parts) > 1 else []

    def along(self, x: Tensor, index: np.ndarray, weight: np.ndarray) -> Tensor:
        """Taps over the last axis."""
        matrix = ir.tap_matrix(index, weight, x.shape[-1])
        ends = np.stack([matrix * x.bounds[0].min(), matrix * x.bounds[1].max()])
        return self.tensors.matmul(x, matrix, (ends.min(axis=0).sum(axis=1), ends.max(axis=0).sum(axis=1)))

    def term(self, x: Tensor, gain: np.ndarray) -> Tensor:
        """FINN moves a Mul into the thresholds after it, which is wrong if it repeats a channel or has a gain of 0."""
        if len(gain) == x.shape[3] and gain.all():
            return self.tensors.affine(x, gain)
        ends = np.stack([gain * end for end in x.bounds])
        matrix = np.diag(gain) if len(gain) == x.shape[3] else gain[:, None]
        return self.tensors.matmul(x, matrix, (ends.min(axis=0), ends.max(axis=0)))

    def threshold(self, x: Tensor, thresholds: np.ndarray, levels: np.ndarray) -> Tensor:
        """A MultiThreshold's steps are equal. So it counts on several copies of x, and a MatMul weighs the counts."""
        tensors, identity = self.tensors, np.eye(x.shape[3], dtype=int)
        groups = _equal_steps(thresholds, np.diff(levels))
        width, never = max(len(at) for _, at in groups), (x.bounds[1].max() | 1) + 1  # even, so float32 holds it
        table = np.array([np.pad(at, (0, width - len(at)), constant_values=never) for _, at in groups])
        heights, base = np.array([height for height, _ in groups]), levels[0]
        container = exact_type(np.abs(np.diff(levels)).sum() + abs(base))
        if len(groups) == 1:
            return tensors.affine(tensors.cast(tensors.count_reached(x, table), container), heights, base)
        copies = tensors.matmul(x, np.tile(identity, (len(groups), 1)), x.bounds)
        counts = tensors.cast(tensors.count_reached(copies, table.repeat(len(identity), axis=0)), container)
        bounds = levels.min(keepdims=True) - base, levels.max(keepdims=True) - base
        return tensors.affine(tensors.matmul(counts, np.kron(heights, identity), bounds), bias=base)

    def requantize(self, x: Tensor, op: ir.Requantize, low: int, high: int) -> Tensor:
        tensors, places, parts = self.tensors, digits(high - low), []
        for place, largest in places:
            thresholds = ((low + place * np.arange(1, largest + 1)) << op.shift) - op.half
            if signed_bits(low, high) - (low >= 0) <= MOST_BITS:
                return tensors.count_reached(x, thresholds, low)
            digit = tensors.count_reached(x, thresholds)
            parts.append(tensors.affine(digit, place))
            if len(parts) < len(places):
                x = tensors.add(x, tensors.affine(digit, -place << op.shift))
        return tensors.affine(reduce(tensors.add, parts), bias=low)
