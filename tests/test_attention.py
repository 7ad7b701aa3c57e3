"""Attention in integers: against a float softmax, and fused in C against the interpreter."""

from dataclasses import replace

import numpy as np
import pytest
from c_programs import SANITIZED, arm, avx_vnni, begin, finish, native
from reference import emit, extreme_features

from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.ranges import prove
from hcompile.compiler.passes import attention
from hcompile.compiler.passes.attention import Attention
from hcompile.targets.c import backend as c


def add_attention(graph, keys, heads, key_width, value_width, late=10, seed=0):
    """On random functions of the input, whose first `keys` locations are the keys."""
    random, channels = np.random.default_rng(seed), graph.ranges[0].channels
    for_keys = graph.add(ir.Gather((0,), np.arange(keys)[None] % graph.ranges[0].locations))

    def operand(x, count, low, high):
        sums = graph.dense(x, random.integers(-9, 10, (count, channels)))
        gained = graph.sum([((high - low) // 64 + 1, sums)], (low + high) * 32)
        return graph.add(ir.Requantize((gained,), 6, low, high))

    found = Attention(
        operand(0, heads * key_width, -127, 127),
        operand(0, heads, 0, 4000),
        operand(for_keys, heads * key_width, -127, 127),
        operand(for_keys, 1, 4, 256),
        operand(for_keys, heads, -30_000, 30_000),
        operand(for_keys, heads * value_width, -127, 127),
        operand(for_keys, 1, attention.LEAST_UNIT, attention.MOST_UNIT),
        heads,
        12,
        late,
    )
    return found, found.build(graph.add, graph.ranges)


def attention_graph(*shape, **options):
    graph = begin(8, (3, 5), -127, 127)
    found, result = add_attention(graph, *shape, **options)
    output = ir.Part(result, np.ones(graph.ranges[result].channels, np.float32))
    return ir.Graph(tuple(graph.ops), tuple(graph.labels), {"y": (output,)}), found, result


def random_features(graph, count=2):
    first = graph.input
    unit = np.random.default_rng(0).uniform(-1, 1, (count, len(first.scale), *first.grid))
    return (unit * first.ceiling[:, None, None]).astype(np.float32)


@pytest.mark.parametrize(("keys", "late"), [(1, 10), (15, 8), (64, 12), (197, 10), (1601, 14), (5000, 11)])
def test_it_is_the_softmax_at_any_number_of_keys(keys, late):
    graph, found, result = attention_graph(keys, 2, 16, 8, late=late)
    assert max(each.reach for each in prove(graph)) < ir.SUM_LIMIT
    values = [
        x[0].reshape(-1, x.shape[-1]).astype(float) for x in interpreter.evaluate(graph, random_features(graph, 1))
    ]
    q, k, v = (values[x].reshape(len(values[x]), 2, -1) for x in (found.queries, found.keys, found.values))
    scores = np.einsum("ihd,jhd->ihj", q, k * values[found.key_scales][..., None]) / 2**12
    scores = (scores * values[found.query_gains][..., None] + values[found.key_biases].T) / 2**late
    weights = 2 ** ((scores - scores.max(axis=2, keepdims=True)) / 32)
    wanted = 8192 * np.einsum("ihj,jhd->ihd", weights, v) / (weights @ values[found.value_units])
    assert np.std(values[result] - wanted.reshape(len(wanted), -1)) < 0.02 * np.std(wanted)


def test_only_the_very_pattern_is_found():
    graph, found, result = attention_graph(70, 2, 8, 4)
    ranges = prove(graph)
    assert [attention.match(graph.ops, ranges, x) for x in range(len(graph.ops))] == [None] * result + [found]
    changes = {ir.Requantize: "shift", ir.Threshold: "base", ir.Sum: "bias", ir.Constant: "values", ir.Gather: "index"}
    for value in range(max(*found.by_key, *found.by_query) + 1, result + 1):
        if name := changes.get(type(op := graph.ops[value])):
            ops = [*graph.ops[:value], replace(op, **{name: getattr(op, name) + 1}), *graph.ops[value + 1 :]]
            assert attention.match(ops, ranges, result) in (None, replace(found, early=13), replace(found, late=11))


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    """Whole tiles and ragged ones, one key and several runs of them, and scores that are flat, sharp and clipped."""
    graph, folder = begin(8, (7, 31), -127, 127), tmp_path_factory.mktemp("attention")
    shapes = [(217, 2, 64, 64, 10), (1, 3, 4, 20, 12), (582, 1, 12, 8, 14), (66, 2, 24, 4, 0), (5, 1, 3, 2, 9)]
    graph = finish(graph, graph.concat([add_attention(graph, *shape)[1] for shape in shapes]))
    emit(c, graph, folder)
    assert (folder / "head_portable.inc").read_text().count("void attend") == len(shapes) - 1  # words of four channels
    return folder, graph, np.concatenate([random_features(graph, 1), extreme_features(graph, 0)[:2]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "flags"), [(native, ["-O2"]), (native, SANITIZED), (avx_vnni, ["-O1"]), (arm, ["-O1"])]
)
def test_every_path_of_the_fused_kernel_is_exact(fused, run, flags):
    run(*fused, flags)
