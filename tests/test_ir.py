"""The interpreter against the equations in ir.py, written out with Python's own integers."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from random_graphs import random_graph
from reference import extreme_features, finish_bands

from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.builder import Builder
from hcompile.compiler.ir.printer import format_graph
from hcompile.compiler.ir.ranges import InvalidGraph, prove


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
        case ir.Select():
            return at(x, op.channels[c])
    return [at(each, k) for each in inputs for k in range(each.shape[2])][c]


@pytest.mark.parametrize("seed", range(25))
def test_every_op_meets_its_equation_and_its_proven_range(seed):
    graph, random = random_graph(seed), np.random.default_rng(seed)
    values = interpreter.evaluate(graph, extreme_features(graph, seed))
    for op, found, proven in zip(graph.ops, values, prove(graph), strict=True):
        assert (proven.low <= found).all() and (found <= proven.high).all()
        for n, i, j, c in random.integers(0, found.shape, (12 * bool(op.inputs), 4)):
            assert found[n, i, j, c] == element(op, [values[x][n] for x in op.inputs], i, j, c)


def one_channel(low=-100, high=100):
    graph, one = Builder(), np.ones(1, np.float32)
    graph.add(ir.Input((), "features", (1, 1), one, np.array([low]), np.array([high]), low * one, high * one))
    return graph


def test_the_host_rounds_ties_to_even_and_clips():
    form = ir.Graph(tuple(one_channel().ops), ("",), {}).input_format
    integers, _ = form.quantize(np.float32([-1e30, -1.5, -0.5, 0.5, 1.5, 2.5, 101]).reshape(-1, 1, 1, 1))
    assert integers.ravel().tolist() == [-100, -2, 0, 0, 2, 2, 100]


def test_a_requantize_is_a_sum_of_heaviside_steps():
    x = np.arange(-40, 41).reshape(-1, 1, 1, 1)
    for shift, (low, high) in itertools.product(range(4), [(-3, 4), (0, 1), (-9, -2)]):
        steps = sum((x >= (k - 0.5) * 2**shift).astype(int) for k in range(low + 1, high + 1))
        assert np.array_equal(interpreter.apply(ir.Requantize((0,), shift, low, high), [x]), low + steps)


def test_a_sum_that_could_wrap_is_refused():
    graph = one_channel(-(2**15), 2**15)
    graph.dense(0, [[2**15 - 1]])
    with pytest.raises(InvalidGraph, match="the limit is 2"):
        graph.dense(0, [[2**15]])


def test_an_op_that_reads_a_later_value_is_refused():
    graph = random_graph(0)
    with pytest.raises(InvalidGraph, match="not an earlier value"):
        prove(replace(graph, ops=(*graph.ops[:-1], replace(graph.ops[-1], inputs=(len(graph.ops),)))))


def test_the_printed_form():
    graph = one_channel()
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
