"""Every path of the generated C against the interpreter, through every entry point."""

import platform
import re

import numpy as np
import pytest
from c_programs import DRIVER, SANITIZED, STRICT, arm, avx_vnni, begin, call, finish, native, run_driver
from marks import need
from random_graphs import random_graph
from reference import emit, extreme_features, features_like_a_backbone, integer_head, make_state

from hcompile.compiler import ir
from hcompile.targets.c import backend as c

pytestmark = pytest.mark.slow


def hard_features(graph, seed=0):
    """Beside the extremes: the floats on either side of each tie, and values that overflow an int32."""
    extreme = extreme_features(graph, seed)
    near = np.nextafter(extreme[4], np.sign(extreme[0] + 1e-9) * np.inf, dtype=np.float32)
    huge = np.where(extreme[6] == 0, np.float32(1e-42), np.sign(extreme[6]) * np.float32(3e38))
    return np.concatenate([extreme, [near, huge]])


def stencils():
    """A padded 3 x 3 convolution, a flip, a mean over the whole image, and a shuffle, on a grid of many tiles."""
    graph, random, sides = begin(37, (23, 17), -100, 155), np.random.default_rng(2), (23, 17)

    def shifted(side, by):
        index = np.arange(side)[:, None] + by
        return index % side, ((index >= 0) & (index < side)).astype(int)

    shifts = [ir.Resample((0,), *shifted(23, y), *shifted(17, x)) for y in (-1, 0, 1) for x in (-1, 0, 1)]
    weight = random.integers(-64, 65, (40, 9 * 37))
    convolved = graph.requantize(graph.dense(graph.concat([graph.add(each) for each in shifts]), weight), 9, -128, 127)
    flip = [part for side in sides for part in (np.arange(side)[::-1, None], np.ones((side, 1), int))]
    gather = [part for side in sides for part in (np.arange(side)[None], random.integers(0, 3, (1, side)))]
    spread = [part for side in sides for part in (np.zeros((side, 1), int), np.ones((side, 1), int))]
    mean = graph.requantize(graph.add(ir.Resample((convolved,), *gather)), 8)
    gated = graph.product(graph.add(ir.Resample((convolved,), *flip)), graph.add(ir.Resample((mean,), *spread)))
    return finish(graph, graph.select(gated, random.permutation(40)), convolved, mean)


def widest_weights():
    """Bytes against pairs that would saturate, pairs that just do not, and weights beyond 8 and 16 bits."""
    graph, random = begin(64, (5, 11), 0, 255), np.random.default_rng(3)
    sums = [
        graph.dense(graph.sum([(1, 0)], k), np.vstack([np.resize(row, 64), -np.resize(row, 64)] * 9))
        for k, row in enumerate(([127], [64], [127, -127], [128, 0], [32767, -9], [32768, 5]), start=1)
    ]
    squares = graph.dense(graph.product(0, 0), random.integers(0, 200, (3, 64)))
    return finish(graph, *sums, squares)


def wide_input():
    """Seventeen bits, a grid of one column, and a staircase too long for a table."""
    graph, steps = begin(5, (53, 1), -(2**16), 2**16), np.arange(-(2**16), 2**16, 997)
    return finish(graph, 0, graph.staircase(0, steps, steps % 1013))


def head(kind, calibrated, grid, channels=48, **settings):
    calibration = features_like_a_backbone(4, channels, grid) if calibrated else None
    return integer_head(make_state(kind, channels, classes=21), calibration, grid, **settings)


GRAPHS = {
    "box32": lambda: head("box32", True, (37, 13), channels=70),
    "box32 uncalibrated": lambda: head("box32", False, (9, 22)),
    "dim20 at 16 bits": lambda: head("dim20", True, (8, 12), activation_bits=16),
    "linear at 11 bits": lambda: head("linear", True, (8, 12), activation_bits=11),
    "cofiber_linear at 3 bits": lambda: head("cofiber_linear", True, (16, 16), weight_bits=2, activation_bits=3),
    "prototype": lambda: head("prototype", True, (7, 7)),
    "stencils": stencils,
    "widest weights": widest_weights,
    "wide input": wide_input,
} | {f"random {seed}": lambda seed=seed: random_graph(seed) for seed in range(6)}
BROAD = ("box32", "box32 uncalibrated", "stencils")


@pytest.fixture
def case(name, tmp_path):
    graph = GRAPHS[name]()
    emit(c, graph, tmp_path)
    usual = features_like_a_backbone(1, len(graph.input.scale), graph.input.grid, seed=5)
    return tmp_path, graph, np.concatenate([usual, hard_features(graph)])


@pytest.mark.parametrize("name", GRAPHS)
def test_this_processors_paths_are_exact_under_the_sanitizers(case):
    native(*case, SANITIZED)


@pytest.mark.parametrize("name", BROAD)
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_optimised_builds_are_exact(case, compiler):
    native(*case, ["-O2"], compiler)


@pytest.mark.parametrize("name", GRAPHS)
def test_the_arm_path_is_exact(case):
    arm(*case, ["-O1"])


@pytest.mark.parametrize("name", BROAD[:2])
def test_the_arm_path_is_exact_under_the_sanitizers(case):
    folder, graph, features = case
    arm(folder, graph, features[:2], SANITIZED)


@pytest.mark.parametrize("name", BROAD[:2])
@pytest.mark.parametrize("flags", [SANITIZED, ["-O2"]])
def test_the_avx_vnni_path_is_exact(case, flags):
    avx_vnni(*case, flags)


@pytest.mark.parametrize("name", ["box32"])
def test_threads_do_not_race(case):
    folder, graph, features = case
    need("gcc")
    call(folder, "gcc", *STRICT, "-O0", "-fsanitize=thread", "-DHEAD_PORTABLE_ONLY", "head.c", DRIVER, "-o", "driver")
    assert run_driver(folder, graph, features[:2]) == {"portable"}


@pytest.mark.parametrize("name", ["prototype"])
def test_older_processors_get_the_paths_that_they_have(case):
    launcher = arm(*case, ["-O2"])
    assert run_driver(*case, *launcher, "cortex-a53") == {"portable"}
    if platform.machine() == "x86_64":
        need("qemu-x86_64")
        native(*case, ["-O2"])
        quiet = "-pcid,-x2apic,-tsc-deadline,-hle,-invpcid,-rtm"  # or qemu warns that it lacks them
        assert run_driver(*case, "qemu-x86_64", "-cpu", f"Haswell,{quiet}") == {"portable", "avx2"}
        assert run_driver(*case, "qemu-x86_64", "-cpu", "Nehalem") == {"portable"}


@pytest.mark.parametrize("name", ["box32"])
def test_the_avx_vnni_path_holds_no_avx512_instruction(case):
    need("gcc", "objdump")
    if platform.machine() != "x86_64":
        pytest.skip("this is no x86 machine")
    call(case[0], "gcc", *STRICT, "-O2", "-c", "head.c")
    functions = call(case[0], "objdump", "-d", "-w", "head.o").stdout.decode().split("\n\n")
    evex = {text.split()[1]: bool(re.search(r":\t62 ", text)) for text in functions if re.match(r"\w+ <", text)}
    assert any("avx_vnni" in name for name in evex)
    assert {"avx512" in name for name, used in evex.items() if used} == {True}
