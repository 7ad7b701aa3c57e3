"""Keeps products of bytes and int8 weights exact on every processor.

On x86 without VNNI, the runtime adds two neighbouring products in 16 bits, which large weights saturate. Weights of
uint8 are safe from that, but with VNNI they take over twice as long. So a model with many has a branch for each case.
"""

from collections.abc import Iterable

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from hcompile.targets.onnx_builder import OnnxBuilder, inputs_of, ints
from hcompile.targets.onnx_int8.nodes import I32, ONE, U8, ZERO, Nodes

WEIGHTS_AT = {"MatMulInteger": 1, "QLinearConv": 3}  # their zero point is two inputs further on
FEWEST_WEIGHTS = 2**15  # fewer do not repay the choosing
MOST_NODES = 2**12  # more spend their time elsewhere, and a second branch doubles the time that they take to load


def without_saturation(model: ModelProto, nodes: Nodes) -> ModelProto:
    """`model` is made of `nodes`, which know the products that can saturate."""
    graph, extra = model.graph, OnnxBuilder(nodes.reserved, "unsigned_")
    names = {node.input[WEIGHTS_AT[node.op_type]] for node in graph.node if node.output[0] in nodes.saturating}
    safe = [_with_unsigned_weights(extra, node) if node.output[0] in nodes.saturating else node for node in graph.node]
    run, constants = [*extra.nodes, *safe], list(graph.initializer)
    weights = sum(len(each.raw_data) for each in constants if each.name in names)
    if weights >= FEWEST_WEIGHTS and len(safe) <= MOST_NODES:
        # Only weights and indices are shared: a kernel takes its zero points and biases from its own branch.
        names |= {each.name for each in constants if each.data_type == TensorProto.INT32 and len(each.dims) > 2}
        own = [each for each in (*constants, *extra.constants.values()) if each.name not in names]
        fast, slow = (_branch(extra, each, graph.output, own) for each in (graph.node, run))
        extra = OnnxBuilder(nodes.reserved, "probe_")
        outputs = [each.name for each in graph.output]
        choice = helper.make_node("If", [_is_exact(extra, graph.input[0])], outputs, then_branch=fast, else_branch=slow)
        run, constants = [*extra.nodes, choice], [each for each in constants if each.name in names]
    constants = _read_by(run, [*constants, *extra.constants.values()])
    graph.CopyFrom(helper.make_graph(run, graph.name, graph.input, graph.output, constants))
    return model


def without_branches(model: ModelProto) -> ModelProto:
    """Only the branch that is exact on every processor. Its outputs have other names."""
    if (last := model.graph.node[-1]).op_type == "If":
        graph, slow = model.graph, helper.get_node_attr_value(last, "else_branch")
        constants = _read_by(slow.node, [*graph.initializer, *slow.initializer])
        graph.CopyFrom(helper.make_graph(slow.node, graph.name, graph.input, slow.output, constants))
    return model


def _with_unsigned_weights(extra: OnnxBuilder, node: NodeProto) -> NodeProto:
    """The runtime works them out when it loads the model."""
    at, changed = WEIGHTS_AT[node.op_type], NodeProto()
    changed.CopyFrom(node)
    changed.input[at] = extra.cast(extra("Add", extra.cast(node.input[at], I32), np.int32(128)), U8)
    changed.input[at + 2] = extra.constant(np.uint8(128))
    return changed


def _branch(
    extra: OnnxBuilder, nodes: Iterable[NodeProto], outputs: Iterable[ValueInfoProto], constants: list[TensorProto]
) -> GraphProto:
    branch = helper.make_graph(list(nodes), "branch", [], list(outputs), _read_by(nodes, constants))
    for number, output in enumerate(branch.output):  # the If takes their names
        (node,) = (node for node in branch.node if output.name in node.output)
        node.name = node.output[0] = output.name = extra.unreserved(f"output_{number}")
    return branch


def _is_exact(nodes: OnnxBuilder, x: ValueInfoProto) -> str:
    """Tries both kinds of product on bytes of 255. They come from the input, so that no tool can store the answer."""
    rank, weights = len(x.type.tensor_type.shape.dim), np.full((16, 4, 1, 1), 127, np.int8)
    first = nodes.cast(nodes("Slice", x.name, ints(*[0] * rank), ints(*[1] * rank)), U8)
    top = nodes("Clip", nodes("Reshape", first, ints(1)), np.uint8(255), np.uint8(255))
    maps = nodes("Expand", top, ints(1, 4, 1, 4))
    small = nodes("QLinearConv", maps, ONE, ZERO, weights, ONE, np.int8(0), np.float32(4 * 255), ZERO)
    sums = nodes("MatMulInteger", maps, weights[..., 0, 0].T)
    least = nodes("ReduceMin", nodes("Mul", nodes("ReduceMin", sums), nodes.cast(small, I32)), keepdims=0)
    return nodes("Equal", least, np.int32(4 * 255 * 127 * 127))


def _read_by(nodes: Iterable[NodeProto], constants: list[TensorProto]) -> list[TensorProto]:
    read = {name for node in nodes for name in inputs_of(node)}
    return [each for each in constants if each.name in read]
