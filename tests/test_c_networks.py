"""Whole networks on the C target: every op, any inputs and outputs, the file of weights, and the folder's module."""

import ctypes
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from c_networks import NETWORKS, mobile, picture
from c_programs import CPU, SANITIZED, STRICT, call, each_path
from hardware_cases import follow_readme
from marks import mostly_slow, need
from random_cnns import Cnn, random_cnn, shuffle_net
from random_graphs import random_inputs, random_network
from reference import mismatches

from hcompile.compiler.ir import interpreter
from hcompile.errors import InputError
from hcompile.targets.base import RunOptions
from hcompile.targets.c import Options, layout, source, standalone
from hcompile.targets.c import backend as c

pytestmark = pytest.mark.usefixtures("c_compiler")

DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include "head.h"
#define IMAGES 4
static void *taken(size_t size) {
    void *data = malloc(size);
    if (fread(data, size, 1, stdin) != 1) exit(1);
    return data;
}
int main(void) {
    const size_t given[] = {%(inputs)s};
    void *x[sizeof given / sizeof *given];
    const size_t sizes[] = {%(sizes)s}, count = sizeof sizes / sizeof *sizes;
    for (size_t k = 0; k < sizeof x / sizeof *x; k++) x[k] = taken(given[k]);
    for (int path = 0; path < HEAD_PATHS; path++) {
        unsigned char *workspace = malloc(3 * HEAD_WORKSPACE + 1);
        float *y[sizeof sizes / sizeof *sizes];
        head_runner runner;
        head_init(&runner, workspace + 1, 3 * HEAD_WORKSPACE);
        for (size_t k = 0; k < count; k++) y[k] = malloc(IMAGES * sizes[k] * 4);
        if (head_use_path(&runner, (head_path)path) == 0) {
            fprintf(stderr, "%%s\\n", head_path_name(runner.path));
            if (head_run(&runner, %(arguments)s, NULL)) return 2;
            for (size_t k = 0; k < count; k++) fwrite(y[k], 4, IMAGES * sizes[k], stdout);
        }
        head_close(&runner);
        for (size_t k = 0; k < count; k++) free(y[k]);
        free(workspace);
    }
    for (size_t k = 0; k < sizeof x / sizeof *x; k++) free(x[k]);
    return 0;
}
"""
GRAPHS = NETWORKS | {"random": lambda: random_network(2, inputs=2)}


def emit(graph, folder):
    c.emit(graph, SimpleNamespace(bands=[], sizes={}), Options(), folder)
    return graph


@pytest.fixture
def unoptimised(monkeypatch):
    monkeypatch.setattr(standalone, "FLAGS", (*standalone.FLAGS, "-O0"))


@pytest.fixture
def deep_rings(monkeypatch):
    """Small images are scheduled as large ones are."""
    monkeypatch.setattr(layout, "RING_BYTES", 0)
    monkeypatch.setattr(layout, "LONG_TILE", 64)


@pytest.fixture
def weights_in_a_file(monkeypatch, unoptimised):
    monkeypatch.setattr(source, "MOST_SOURCE_BYTES", 0)


def assert_exact_on_each_path(graph, folder):
    """Of four images on three threads, each thread runs one alone, and all share the last."""
    runner, inputs = (
        c.start(folder, emit(graph, folder), RunOptions(threads=3), all_paths=True),
        random_inputs(graph, 0),
    )
    wanted = interpreter.run(graph, *inputs)
    for path in each_path(runner):
        assert mismatches(runner(*inputs), wanted) == 0, path


def run_driver(graph, folder, compiler, flags, *launcher):
    """The names of the paths that ran, all of them exactly."""
    need(compiler, *launcher[:1])
    inputs, outputs = random_inputs(emit(graph, folder), 1), range(len(graph.outputs))
    parts = {
        "inputs": [str(x.nbytes) for x in inputs],
        "sizes": [f"HEAD_OUTPUT{k}_SIZE" for k in outputs],
        "arguments": [*(f"x[{k}]" for k in range(len(inputs))), "IMAGES", *(f"y[{k}]" for k in outputs)],
    }
    (folder / "driver.c").write_text(DRIVER % {name: ", ".join(each) for name, each in parts.items()})
    call(folder, compiler, *STRICT, *flags, "head.c", "driver.c", "-o", "driver")
    given = b"".join(x.tobytes() for x in inputs)
    done = subprocess.run([*launcher, "./driver"], cwd=folder, input=given, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    paths, wanted = done.stderr.decode().split(), np.hstack([y.ravel() for y in interpreter.run(graph, *inputs)])
    for path, found in zip(paths, np.frombuffer(done.stdout, np.float32).reshape(len(paths), -1), strict=True):
        assert np.count_nonzero(found != wanted) == 0, path
    return set(paths)


@pytest.mark.parametrize("seed", mostly_slow(range(8)))
def test_random_networks_are_exact(seed, tmp_path, unoptimised):
    assert_exact_on_each_path(random_network(seed, inputs=1 + seed % 3), tmp_path)


@pytest.mark.parametrize("seed", mostly_slow(range(4)))
def test_random_cnns_are_exact(seed, tmp_path, unoptimised, deep_rings):
    assert_exact_on_each_path(random_cnn(seed), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", GRAPHS)
def test_this_processors_paths_are_exact_under_the_sanitizers(name, tmp_path, deep_rings):
    wanted = {"portable"} | {path for path in ("avx2", "avx_vnni", "avx512_vnni") if path in CPU}
    assert run_driver(GRAPHS[name](), tmp_path, "gcc", SANITIZED) >= wanted


@pytest.mark.slow
@pytest.mark.parametrize("name", GRAPHS)
def test_the_arm_path_is_exact(name, tmp_path):
    launcher = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", "neoverse-n1")
    assert run_driver(GRAPHS[name](), tmp_path, "aarch64-linux-gnu-gcc", ["-O0"], *launcher) == {"portable", "arm_dot"}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "compiler"), [("mobile", "clang"), ("tokens", "gcc")])
def test_optimised_builds_are_exact(name, compiler, tmp_path):
    assert "portable" in run_driver(GRAPHS[name](), tmp_path, compiler, ["-O2"])


@pytest.mark.slow
def test_threads_do_not_race(tmp_path, deep_rings):
    flags = ("-O0", "-fsanitize=thread", "-DHEAD_PORTABLE_ONLY")
    assert run_driver(mobile(), tmp_path, "gcc", flags) == {"portable"}


@pytest.mark.slow
def test_more_threads_than_cores_give_the_same_call_after_call(tmp_path, unoptimised):
    graph = emit(shuffle_net(), tmp_path)
    (pixels,), runner = random_inputs(graph, 0), c.start(tmp_path, graph, RunOptions(threads=4 * os.cpu_count()))
    (wanted,) = interpreter.run(graph, pixels)
    assert all(np.array_equal(runner(pixels[k % 4, None])[0][0], wanted[k % 4]) for k in range(200))


def test_like_layers_share_their_code(tmp_path):
    def functions(depth):
        net, x = Cnn(0), 0
        for _ in range(depth):
            x = net.layer(net.layer(x, 32), 32, 3, groups=32)
        emit(net.finished(x), tmp_path)
        return len(re.findall(r"APART void (?!stage)", (tmp_path / "head_avx2.inc").read_text()))

    assert functions(24) <= functions(4) + 2  # a layer whose sums cannot reach a clip has a kernel without it


def test_weights_that_are_cut_short_changed_or_missing_are_refused(tmp_path, weights_in_a_file):
    graph, file = emit(shuffle_net(), tmp_path), tmp_path / "head_weights.bin"
    (pixels,), whole = random_inputs(graph, 0), file.read_bytes()
    library = standalone.Library(tmp_path)
    assert mismatches(library(pixels), interpreter.run(graph, pixels)) == 0
    for data in (whole[:-64], whole + bytes(4), whole[64:] + whole[:64], whole[:-1] + b"\1", b""):
        file.write_bytes(data)
        with pytest.raises(InputError, match=r"head_weights\.bin is damaged, or is another network's"):
            c.start(tmp_path, graph, RunOptions(threads=2))
    file.unlink()
    with pytest.raises(InputError, match=r"cannot read .*head_weights\.bin"):
        c.start(tmp_path, graph, RunOptions())
    state, workspace = ctypes.create_string_buffer(library.state_size), np.empty_like(library.workspace)
    assert library.init(state, workspace.ctypes.data, workspace.size) == 0
    assert library.run(state, pixels.ctypes.data, 1, None, None) == -2


@pytest.mark.slow
def test_the_readme_builds_the_example_with_its_weights(tmp_path, weights_in_a_file):
    (folder := tmp_path / "network").mkdir()
    (pixels,) = random_inputs(graph := emit(shuffle_net(), folder), 0)
    found = re.findall(r"channel (\d+) at location (\d+), value (\S+)", follow_readme(folder, pixels, ("sh", 0)))
    for (channel, location, value), wanted in zip(found, interpreter.run(graph, pixels)[0], strict=True):
        assert wanted[int(channel)].flat[int(location)] == wanted.max() == float(value)


@pytest.mark.slow
def test_the_folders_module_needs_only_numpy(tmp_path):
    (x,) = random_inputs(graph := emit(picture(), tmp_path), 0)
    np.save(tmp_path / "x.npy", x)
    code = "import sys; sys.modules['hcompile'] = None; import head, numpy as n; "
    call(tmp_path, sys.executable, "-c", code + "n.savez('y', *head.Library('.', 2)(n.load('x.npy')))")
    assert mismatches(list(np.load(tmp_path / "y.npz").values()), interpreter.run(graph, x)) == 0


def test_arrays_that_c_would_misread_are_refused(tmp_path, weights_in_a_file):
    (pixels,), library = random_inputs(emit(shuffle_net(), tmp_path), 0), standalone.Library(tmp_path)
    assert mismatches(library(pixels.astype(float)), library(pixels)) == 0
    assert library(pixels[:0])[0].shape == (0, 16, 3, 4)
    faults = {"takes features of": [pixels[0]], "whole numbers": [pixels / 255], "takes 1 inputs": [pixels, pixels]}
    for complaint, given in faults.items():
        with pytest.raises(ValueError, match=complaint):
            library(*given)
