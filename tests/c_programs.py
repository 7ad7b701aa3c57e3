"""Builds the generated C with a driver, and runs each of its paths against the interpreter."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from marks import need
from reference import (
    finish_bands,
    integer_input,
)

from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter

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
    return integer_input(low, high, channels, grid, np.random.default_rng(1).uniform(0.01, 0.1, channels))


def each_path(runner):
    """Makes a runner with all paths take each that this processor has."""
    library = runner.library
    return (path for path in range(5) if library.library.head_use_path(library.state, path) == 0)
