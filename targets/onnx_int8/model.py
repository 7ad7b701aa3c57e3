"""A threshold graph as one ONNX model of standard ops."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from hcompile.compiler import ir
from hcompile.compiler.passes import users
from hcompile.compiler.ranges import prove
from hcompile.targets.onnx_int8 import arithmetic, bytewise
from hcompile.targets.onnx_int8.arithmetic import Fusion
from hcompile.targets.onnx_int8.nodes import F32, F64, U8, Carrier, Nodes, compact, exact_type, ints
from hcompile.targets.onnx_int8.staircase import look_up

OPSET, IR_VERSION = 13, 7
INPUT = "features"
ARITHMETIC = (ir.Dense, ir.Resample, ir.Sum, ir.Product)


def build_model(graph: ir.Graph) -> onnx.ModelProto:
    emitter = Emitter(graph)
    locations = sum(emitter.ranges[band.outputs[0].value].locations for band in graph.bands)
    shapes: list[list[int]] = [[locations, len(graph.bands[0].outputs[0].scale)], [locations, 4], [locations]]
    features = graph.features
    body = helper.make_graph(
        emitter.nodes.nodes,
        "head",
        [helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, ["N", len(features.scale), *features.grid])],
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", *shape])
            for name, shape in zip(ir.OUTPUT_NAMES, shapes, strict=True)
        ],
        list(emitter.nodes.constants.values()),
    )
    model = helper.make_model(
        body, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION, producer_name="hcompile"
    )
    onnx.checker.check_model(model, full_check=True)
    return model


class Emitter:
    """`carriers` has every value but those that are fused into the Requantize that alone reads them."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self.ranges, self.nodes = graph, prove(graph), Nodes()
        self.carriers: dict[ir.Value, Carrier] = {}
        self.quantize_features()
        for value, (op, readers) in enumerate(zip(graph.ops, users(graph.ops, graph.output_values), strict=True)):
            fused = isinstance(op, ARITHMETIC) and len(readers) == 1 and isinstance(readers[0], ir.Requantize)
            if op.inputs and not fused:
                self.nodes.scope = f"v{value}"
                self.carriers[value] = self.emit(value, Fusion())
        for role, name in enumerate(ir.OUTPUT_NAMES):
            self.nodes.scope = name
            self.nodes("Concat", *(self.scaled(band.outputs[role], role) for band in graph.bands), axis=1, name=name)

    def emit(self, value: ir.Value, fusion: Fusion) -> Carrier:
        nodes, op, result = self.nodes, self.graph.ops[value], self.ranges[value]
        if isinstance(op, ir.Requantize):
            return self.requantize(op, value)
        inputs, sources = [self.carriers[x] for x in op.inputs], [self.ranges[x] for x in op.inputs]
        match op:
            case ir.Dense():
                return arithmetic.dense(nodes, op, inputs[0], sources[0], result, fusion)
            case ir.Resample():
                return arithmetic.resample(nodes, op, inputs[0], sources[0], result, fusion)
            case ir.Sum():
                return arithmetic.weighted_sum(nodes, op, inputs, sources, result, fusion)
            case ir.Product():
                return arithmetic.product(nodes, inputs, sources, result, fusion)
            case ir.Threshold():
                return look_up(nodes, op, inputs[0], sources[0], result)
            case ir.Select():
                return self.select(inputs[0], op.channels)
            case ir.Concat():
                offsets = [x.offset for x in inputs if x.offset is not None]
                if len(offsets) == len(inputs):
                    return Carrier(nodes("Concat", *(x.name for x in inputs), axis=3), U8, np.concatenate(offsets))
                dtype = exact_type(result.magnitude)
                return Carrier(nodes("Concat", *(nodes.real(x, dtype) for x in inputs), axis=3), dtype)
        raise TypeError(f"there is no ONNX rule for {type(op).__name__}")

    def requantize(self, op: ir.Requantize, value: ir.Value) -> Carrier:
        nodes, source = self.nodes, op.inputs[0]
        producer, before = self.graph.ops[source], self.ranges[source]
        fusion = Fusion(op.shift, (max(-op.low, op.high) << op.shift) + op.half)
        if source in self.carriers:
            dtype = fusion.exact_type(before.magnitude)
            x = nodes.affine(nodes.real(self.carriers[source], dtype), dtype, fusion.gain, fusion.bias)
        else:
            inputs = [self.carriers[x] for x in producer.inputs]
            if isinstance(producer, ir.Sum) and (fast := bytewise.clipped_sum(nodes, producer, inputs, op)):
                return fast
            if isinstance(producer, ir.Resample) and (
                fast := bytewise.rounded_average(nodes, producer, inputs[0], self.ranges[producer.inputs[0]], op)
            ):
                return fast
            fused = self.emit(source, fusion)
            x, dtype = fused.name, fused.dtype
        after = self.ranges[value]
        if dtype == F32 and after.magnitude > ir.FLOAT32_LIMIT:  # only a clip far outside the input's range does this
            x, dtype = nodes.cast(x, F64), F64
        if op.shift:
            x = nodes("Floor", x)
        if (before.low.min() + op.half) >> op.shift < op.low or (before.high.max() + op.half) >> op.shift > op.high:
            x = nodes("Clip", x, dtype.type(op.low), dtype.type(op.high))
        narrow = exact_type(after.magnitude)
        return Carrier(nodes.real(Carrier(x, dtype), narrow), narrow)

    def select(self, x: Carrier, channels: np.ndarray) -> Carrier:
        if (np.diff(channels) == 1).all():
            name = self.nodes("Slice", x.name, channels[:1], channels[-1:] + 1, ints(3))
        else:
            name = self.nodes("Gather", x.name, channels, axis=3)
        return Carrier(name, x.dtype, None if x.offset is None else x.offset[channels])

    def quantize_features(self) -> None:
        nodes, form = self.nodes, self.graph.input_format
        steps = form.high - form.low
        if not form.max_exponent and steps.max() < 256:
            x = nodes("QuantizeLinear", INPUT, form.scale, (-form.low).astype(U8), axis=1)
            x = nodes("Transpose", x, perm=[0, 2, 3, 1])
            if steps.min() < 255:
                x = nodes.cast(nodes("Min", nodes.cast(x, F32), compact(steps, F32)), U8)
            self.carriers[0] = Carrier(x, U8, form.low)
            return
        scale: str | np.ndarray = compact(form.scale, F32)
        if form.max_exponent:
            axes = [1, 2, 3]
            peak = nodes(
                "Max", nodes("ReduceMax", INPUT, axes=axes), nodes("Neg", nodes("ReduceMin", INPUT, axes=axes))
            )
            exceeded = nodes.cast(nodes("Greater", peak, form.exponent_limits()), F32)
            exponent = nodes("ReduceSum", exceeded, ints(3))
            powers = np.ldexp(np.float32(1), np.arange(form.max_exponent + 1))
            scale = nodes("Mul", nodes("Gather", powers, nodes.cast(exponent, np.int32)), scale)
            self.carriers[[type(op) for op in self.graph.ops].index(ir.Exponent)] = Carrier(exponent, F32)
        x = nodes("Round", nodes("Div", nodes("Transpose", INPUT, perm=[0, 2, 3, 1]), scale))
        low, high = compact(form.low, F32), compact(form.high, F32)
        x = nodes("Min", nodes("Max", x, low), high) if low.ndim or high.ndim else nodes("Clip", x, low, high)
        self.carriers[0] = Carrier(x, F32)

    def scaled(self, output: ir.Output, role: int) -> str:
        nodes, proven = self.nodes, self.ranges[output.value]
        if proven.channels > 1:
            x = nodes("Mul", nodes.real(self.carriers[output.value], F32), output.scale)
        else:
            # The optimiser would move a float32 scalar into the matrix product before it, and round differently.
            x = nodes("Mul", nodes.real(self.carriers[output.value], F64), output.scale.astype(F64))
            x = nodes.cast(x, F32)
        return nodes("Reshape", x, ints(0, proven.locations, proven.channels)[: 2 if role == 2 else 3])
