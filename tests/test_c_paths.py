"""Every path of the generated C against the interpreter, through every entry point."""

import platform
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hardware_cases import need
from random_graphs import random_graph
from reference import emit, extreme_features, features_like_a_backbone, finish_bands, integer_head, make_state

from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.builder import Builder
from hcompile.targets.c import backend as c

pytestmark = pytest.mark.slow

DRIVER = Path(__file__).with_name("c_driver.c")
STRICT = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-pthread", "-DHEAD_THREADS", "-I.")
SANITIZED = ("-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
CPU = Path("/proc/cpuinfo").read_text().split() if Path("/proc/cpuinfo").exists() else []


def call(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return done


def expected(graph, features):
    """What the driver writes for one run, as 32-bit words."""
    values = interpreter.evaluate(graph, features)
    extremes = np.stack([features.min(axis=(2, 3), initial=0), features.max(axis=(2, 3), initial=0)], axis=1)
    floats = [*interpreter.run(graph, features), extremes]
    parts = [(each + np.float32(0)).ravel().view(np.int32) for each in floats]
    for k, exponent in enumerate(graph.input_format.quantize(features)[1]):
        parts += [[exponent], values[0][k].ravel()]
        parts += [values[value][k].ravel() for value in graph.output_values]
    return np.concatenate(parts), sum(each.size for each in floats)


def run_driver(folder, graph, features, *launcher, only=()):
    """The names of the paths that ran, all of them exactly."""
    features.tofile(folder / "features")
    done = call(folder, *launcher, "./driver", "features", str(len(features)), *only)
    paths, (wanted, floats) = done.stderr.decode().split(), expected(graph, features)
    for path, found in zip(paths, np.frombuffer(done.stdout, np.int32).reshape(len(paths), -1).copy(), strict=True):
        found[:floats].view(np.float32)[:] += 0  # no negative zero
        assert np.count_nonzero(found != wanted) == 0, path
    return set(paths)


def native(folder, graph, features, flags, compiler="gcc"):
    need(compiler)
    call(folder, compiler, *STRICT, *flags, "head.c", DRIVER, "-o", "driver")
    wanted = {"portable"} | {name for name in ("avx2", "avx_vnni", "avx512_vnni") if name in CPU}
    assert run_driver(folder, graph, features) >= wanted


def arm(folder, graph, features, flags):
    need("aarch64-linux-gnu-gcc", "qemu-aarch64")
    call(folder, "aarch64-linux-gnu-gcc", *STRICT, *flags, "head.c", DRIVER, "-o", "driver")
    # The leak checker traces its own process, which qemu-user cannot do.
    launcher = ("env", "ASAN_OPTIONS=detect_leaks=0", "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu")
    assert run_driver(folder, graph, features, *launcher, "neoverse-n1") == {"portable", "arm_dot"}
    return launcher


def avx_vnni(folder, graph, features, flags):
    """The AVX-VNNI path on an AVX-512 processor: its two own instructions are assembled in their other encoding."""
    need("gcc")
    if "avx512_vnni" not in CPU or "avx_vnni" in CPU:
        pytest.skip("this processor runs AVX-VNNI as it is, or has neither encoding")
    text = call(folder, "gcc", *STRICT, *flags, "-S", "head.c", "-o", "-").stdout.decode()
    (folder / "head.s").write_text(text.replace("{vex} vpdp", "vpdp"))
    assert "{vex} vpdp" in text
    call(folder, "gcc", *STRICT, *flags, "head.s", DRIVER, "-o", "driver")
    assert run_driver(folder, graph, features, only=["3"]) == {"avx_vnni"}


def hard_features(graph, seed=0):
    """Beside the extremes: the floats on either side of each tie, and values that overflow an int32."""
    extreme = extreme_features(graph, seed)
    near = np.nextafter(extreme[4], np.sign(extreme[0] + 1e-9) * np.inf, dtype=np.float32)
    huge = np.where(extreme[6] == 0, np.float32(1e-42), np.sign(extreme[6]) * np.float32(3e38))
    return np.concatenate([extreme, [near, huge]])


def finish(graph, *values):
    """One band for each value, whose outputs depend on all its channels."""
    random, bands = np.random.default_rng(0), []
    for value in values:
        narrow = graph.requantize(value, max(0, graph.ranges[value].bits - 15))
        both = graph.concat([narrow, graph.requantize(value, 0, -99, 99)])
        outputs = [graph.dense(both, random.choice([-1, 1], (n, graph.ranges[both].channels))) for n in (19, 4, 1)]
        scales = [random.uniform(1e-4, 1, n).astype(np.float32) for n in (19, 4, 1)]
        bands.append(tuple(map(ir.Part, outputs, scales)))
    return finish_bands(graph, bands)


def begin(channels, grid, low, high):
    graph, scale = Builder(), np.random.default_rng(1).uniform(0.01, 0.1, channels).astype(np.float32)
    low, high = np.broadcast_to(low, channels), np.broadcast_to(high, channels)
    graph.add(ir.Input((), "features", grid, scale, low, high, np.float32(low * scale), np.float32(high * scale)))
    return graph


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
