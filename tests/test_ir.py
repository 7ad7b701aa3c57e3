"""The interpreter against the equations in ir.py, written out with Python's own integers."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from random_graphs import NETWORK_OPS, random_graph, random_inputs, random_network
from reference import extreme_features, finish_bands, integer_input

from hcompile.compiler import ir
from hcompile.compiler.ir import floatgraph, interpreter, storage
from hcompile.compiler.ir.printer import format_graph
from hcompile.compiler.ir.ranges import InvalidGraph, prove
from hcompile.compiler.passes.decompose import DECOMPOSABLE, decompose


def window_places(window, x, i, j):
    for tap, (s, t) in enumerate(itertools.product(*map(range, window.kernel))):
        row = i * window.stride[0] + s * window.dilation[0] - window.before[0]
        column = j * window.stride[1] + t * window.dilation[1] - window.before[1]
        if 0 <= row < x.shape[0] and 0 <= column < x.shape[1]:
            yield tap, row, column


def element(op, inputs, i, j, c):
    def at(x, channel=c, row=i, column=j):
        return int(x[min(row, len(x) - 1), min(column, x.shape[1] - 1), min(channel, x.shape[2] - 1)])

    x = inputs[0]
    match op:
        case ir.Dense():
            return int(op.bias[c]) + sum(int(weight) * at(x, k) for k, weight in enumerate(op.weight[c]))
        case ir.Resample():
            rows, columns = (
                zip(op.row_index[i], op.row_weight[i], strict=True),
                list(zip(op.column_index[j], op.column_weight[j], strict=True)),
            )
            return sum(int(a) * int(b) * at(x, c, row, column) for row, a in rows for column, b in columns)
        case ir.Sum():
            return int(op.bias[c]) + sum(int(gain[c]) * at(each) for gain, each in zip(op.gains, inputs, strict=True))
        case ir.Threshold():
            return op.base + sum(int(step) for t, step in zip(op.thresholds, op.steps, strict=True) if at(x) >= t)
        case ir.Requantize():
            return min(max((2 * at(x) + 2**op.shift) // 2 ** (op.shift + 1), op.low), op.high)
        case ir.Product():
            return at(x) * at(inputs[1])
        case ir.Conv():
            width = x.shape[2] // op.groups
            first = c // (len(op.bias) // op.groups) * width
            return int(op.bias[c]) + sum(
                int(op.weight[c, tap * width + k]) * at(x, first + k, row, column)
                for tap, row, column in window_places(op.window, x, i, j)
                for k in range(width)
            )
        case ir.MaxPool():
            return max(at(x, c, row, column) for _, row, column in window_places(op.window, x, i, j))
        case ir.ReduceMax():
            width = x.shape[2] // op.groups
            return max(at(x, c * width + k) for k in range(width))
        case ir.Gather():
            return 0 if op.index[i, j] < 0 else at(x, c, *divmod(op.index[i, j], x.shape[1]))
        case ir.MatMul():
            b = inputs[1].reshape(-1, inputs[1].shape[2])
            count, width = len(b), b.shape[1] // op.heads
            if op.over == "locations":
                return sum(at(x, c // width * count + k) * int(b[k, c]) for k in range(count))
            return sum(at(x, k) * int(b[c % count, k]) for k in range(c // count * width, (c // count + 1) * width))
        case ir.Select():
            return at(x, op.channels[c])
    return [at(each, k) for each in inputs for k in range(each.shape[2])][c]


@pytest.mark.parametrize("seed", range(50))
def test_every_op_meets_its_equation_and_its_proven_range(seed):
    graph = random_network(seed, inputs=1 + seed % 2) if seed >= 25 else random_graph(seed)
    inputs = random_inputs(graph, seed) if graph.specs else [extreme_features(graph, seed)]
    values, random = interpreter.evaluate(graph, *inputs), np.random.default_rng(seed)
    for op, found, proven in zip(graph.ops, values, prove(graph), strict=True):
        assert (proven.low <= found).all() and (found <= proven.high).all()
        for n, i, j, c in random.integers(0, found.shape, (12 * bool(op.inputs), 4)):
            assert found[n, i, j, c] == element(op, [values[x][n] for x in op.inputs], i, j, c)


@pytest.mark.parametrize("seed", range(12))
def test_a_network_is_the_same_when_saved_and_when_decomposed(seed, tmp_path):
    graph = random_network(seed, inputs=1 + seed % 2)
    (tmp_path / "graph").write_bytes(storage.to_bytes(graph))
    inputs, basic = random_inputs(graph, seed), decompose(graph)
    assert not any(isinstance(op, DECOMPOSABLE) for op in basic.ops)
    expected = interpreter.run(graph, *inputs)
    assert [y.shape[1:] for y in expected] == [graph.specs[name].shape[1:] for name in graph.outputs]
    for other in (storage.load_graph(tmp_path / "graph"), basic):
        assert all(map(np.array_equal, interpreter.run(other, *inputs), expected))


@pytest.mark.parametrize("seed", range(12))
def test_the_float_graph_reads_the_shared_ops_as_the_interpreter_does(seed):
    graph = random_network(seed)
    values = interpreter.evaluate(graph, *random_inputs(graph, seed))
    for op, wanted in zip(graph.ops, values, strict=True):
        if op.inputs and isinstance(op, NETWORK_OPS):
            inputs = [torch.tensor(values[x], dtype=torch.float64) for x in op.inputs]
            assert np.array_equal(floatgraph.apply(op, inputs), wanted)
            shape = floatgraph.shape_of(op, [floatgraph.Shape(tuple(x.shape[1:3]), x.shape[3]) for x in inputs])
            assert (*shape.grid, shape.channels) == wanted.shape[1:]


def test_the_host_rounds_ties_to_even_and_clips():
    form = ir.Graph(tuple(integer_input(-100, 100).ops), ("",), {}).input_format
    integers, _ = form.quantize(np.float32([-1e30, -1.5, -0.5, 0.5, 1.5, 2.5, 101]).reshape(-1, 1, 1, 1))
    assert integers.ravel().tolist() == [-100, -2, 0, 0, 2, 2, 100]


def test_a_requantize_is_a_sum_of_heaviside_steps():
    x = np.arange(-40, 41).reshape(-1, 1, 1, 1)
    for shift, (low, high) in itertools.product(range(4), [(-3, 4), (0, 1), (-9, -2)]):
        steps = sum((x >= (k - 0.5) * 2**shift).astype(int) for k in range(low + 1, high + 1))
        assert np.array_equal(interpreter.apply(ir.Requantize((0,), shift, low, high), [x]), low + steps)


def test_a_sum_that_could_wrap_is_refused():
    graph = integer_input(-(2**15), 2**15)
    graph.dense(0, [[2**15 - 1]])
    with pytest.raises(InvalidGraph, match="the limit is 2"):
        graph.dense(0, [[2**15]])


def test_an_op_that_reads_a_later_value_is_refused():
    graph = random_graph(0)
    with pytest.raises(InvalidGraph, match="not an earlier value"):
        prove(replace(graph, ops=(*graph.ops[:-1], replace(graph.ops[-1], inputs=(len(graph.ops),)))))


def test_the_printed_form():
    graph = integer_input(-100, 100)
    graph.label = "head"
    sums = graph.requantize(graph.dense(0, [[3], [-2], [0], [1]]), 1, -128, 127)
    outputs = [(graph.select(sums, [0]), 1), (sums, 4), (0, 1)]
    text = format_graph(finish_bands(graph, [tuple(ir.Part(v, np.ones(n, np.float32)) for v, n in outputs)]))
    assert [" ".join(line.split()) for line in text.splitlines()] == [
        "%0 = Input() features 1x1x1 i8 [-100, 100] # input",
        "%1 = Dense(%0) 4x1 i3, 3 nonzero 1x1x4 i10 [-300, 300] # head",
        "%2 = Requantize(%1) >> 1 1x1x4 i8 [-128, 127] # head",
        "%3 = Select(%2) channels 0 1x1x1 i8 [-128, 127] # head",
        *("class_logits = %3", "box_logs = %2", "centerness_logits = %0"),
    ]
