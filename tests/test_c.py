"""The C target as its users meet it: through load, the command line, CMake and a microcontroller's compiler."""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from random_graphs import random_graph
from reference import KINDS, emit, extreme_features, integer_head, make_state, mismatches
from test_c_paths import call, need

import hcompile
from hcompile.compiler.ir import interpreter
from hcompile.errors import InputError, RangeError, TargetError
from hcompile.outputs import files_in
from hcompile.runtime.artifact import read_artifact
from hcompile.targets.base import RunOptions
from hcompile.targets.c import backend as c
from hcompile.targets.c import library
from hcompile.targets.c.emitter import sources


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    need("cc")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    return hcompile.compile_head(tiny / "onnx", "c", tmp_path_factory.mktemp("c") / "my head; $x").folder


@pytest.fixture(scope="module")
def graph(folder):
    return read_artifact(folder).graph


@pytest.fixture
def features(tiny):
    return np.load(tiny / "features.npy")


def assert_exact_on_each_path(graph, features, folder):
    emit(c, graph, folder)
    runner, wanted = c.start(folder, graph, RunOptions(threads=3)), interpreter.run(graph, features)
    for path in range(5):
        if runner.library.head_use_path(runner.state, path) == 0:
            assert mismatches(runner(features), wanted) == 0, path
            assert mismatches(runner(features[:1]), [each[:1] for each in wanted]) == 0, path


@pytest.mark.parametrize("seed", range(6, 36))
def test_random_graphs_are_exact(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(library, "FLAGS", (*library.FLAGS, "-O0"))
    graph = random_graph(seed, ops=(6, 12, 24)[seed % 3])
    assert_exact_on_each_path(graph, extreme_features(graph, seed), tmp_path)


@pytest.mark.parametrize(("kind", "calibrated"), [("box32_pruned", True), ("prototype", True), ("dim20", False)])
def test_real_heads_are_exact(kind, calibrated, shared, tmp_path):
    features = np.load(shared / "heads/expected/small/features.npy").astype(np.float32)
    options = {"calib": features if calibrated else None, "activation": "gelu", "grid": 32}
    graph = hcompile.compile_head(shared / f"heads/small/{kind}.pt", "c", tmp_path / "c", **options).program.graph
    assert_exact_on_each_path(graph, np.concatenate([features, extreme_features(graph)[:2]]), tmp_path)


@pytest.mark.parametrize("threads", [None, 2, 1000])
def test_load_equals_the_interpreter_and_leaves_the_folder_alone(folder, graph, features, threads):
    before = files_in(folder)
    with hcompile.load(folder, threads=threads) as head:
        for count in (1, 3, 20):
            assert mismatches(head(features[:count]), interpreter.run(graph, features[:count])) == 0
    assert files_in(folder) == before


def test_threads_end_with_the_head_and_a_forked_process_gets_its_own(folder, graph, features):
    def threads():
        return {each.id for each in psutil.Process().threads()}

    before, wanted = threads(), interpreter.run(graph, features)
    closed, dropped = (c.start(folder, graph, RunOptions(threads=3)) for _ in range(2))
    assert len(threads() - before) == 4 and mismatches(closed(features), wanted) == 0
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(any(mismatches(closed(features), wanted) for _ in range(20))), daemon=True
    )
    child.start(), child.join(60)
    assert child.exitcode == 0
    closed.close(), closed.close()
    del dropped
    deadline = time.monotonic() + 10  # the kernel lists a joined thread a moment longer
    while threads() - before:
        assert time.monotonic() < deadline
    with pytest.raises(TargetError, match="closed"):
        closed(features)


def test_the_command_compiles_and_verifies(command, tiny, tmp_path):
    assert command(tiny / "onnx", "--target", "c", "-o", "head")[0] == 0
    status, _, complaint = command("verify", "head", "--features", tiny / "features.npy", "-o", "report")
    assert status == 0, complaint
    assert json.loads((tmp_path / "report/report.json").read_text())["mismatches"] == {"c": 0}


def test_any_array_layout_and_overlapping_calls_give_the_same(folder, graph, features):
    unaligned = np.frombuffer(b"." + features.tobytes(), np.float32, offset=1).reshape(features.shape)
    runner, wanted = c.start(folder, graph, RunOptions()), interpreter.run(graph, features)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(runner, [unaligned, np.asfortranarray(features), features.astype(float)] * 8):
            assert mismatches(found, wanted) == 0
    with pytest.raises(InputError, match="takes features of"):
        runner(features[:, :, 1:])


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf, 1e3, -1e3])
def test_one_bad_feature_is_refused_by_load_and_by_c(folder, features, bad):
    runner, features = c.start(folder, graph, RunOptions(threads=2)), features[:1]

    def status():
        return runner.library.head_run(runner.state, features.ctypes.data, 1, None, None, None, None)

    assert status() == 0
    features[0, -1, -1, -1] = bad
    for path in range(5):
        if runner.library.head_use_path(runner.state, path) == 0:
            assert status() == -1
            np.testing.assert_equal(runner.with_extremes(features)[1][0, int(not np.signbit(bad)), -1], bad)
    with pytest.raises(RangeError if np.isfinite(bad) else InputError, match="image 0"):
        hcompile.load(folder)(features)


def test_builds_are_kept_by_content(tmp_path):
    (first := tmp_path / "a").mkdir(), (second := tmp_path / "b").mkdir()
    for each in (first, second):
        emit(c, random_graph(0, ops=2), each)
    built = library.build(first)
    made = built.stat().st_mtime_ns
    assert library.build(second) == built and built.stat().st_mtime_ns == made
    with (second / "head_tables.inc").open("a") as file:
        file.write("#error changed\n")
    with pytest.raises(TargetError, match=r"b/head_tables\.inc.*changed"):
        library.build(second)
    assert not list(built.parent.glob(".*"))
    built.write_bytes(b"damaged")
    with pytest.raises(TargetError, match="delete it"):
        c.start(first, random_graph(0, ops=2), RunOptions())


def test_a_missing_compiler_or_source_is_named(folder, graph, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"head\.c"):
        c.start(tmp_path, graph, RunOptions())
    monkeypatch.setenv("CC", "no-such-compiler -m64")
    with pytest.raises(InputError, match="needs a C compiler, and no-such-compiler"):
        hcompile.load(folder)


def test_running_imports_neither_torch_nor_the_emitter(folder):
    code = "import sys, hcompile; hcompile.load(sys.argv[1]); assert not {'torch', 'jinja2'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, folder], check=True)


def test_emitting_is_repeatable_and_users_text_never_becomes_code(tiny, folder, tmp_path):
    names = ['*/ #error "x" /*', "a\\", "??/", "%s%n", "é", "{{ 1 }}"]
    (tmp_path / "names.json").write_text(json.dumps(names))
    options = {"calib": tiny / "calib.npy", "activation": "gelu", "classes": tmp_path / "names.json"}
    named = hcompile.compile_head(tiny / "model.pt", "c", tmp_path / "c", **options)
    assert named.program.class_names == names
    for name, text in sources(read_artifact(folder).graph).items():
        assert (named.folder / name).read_text() == (folder / name).read_text() == text


def test_cmake_builds_the_example(tiny, graph, features, tmp_path):
    need("cmake", "make")
    hcompile.compile_head(tiny / "onnx", "c", tmp_path / "head")
    call(tmp_path, "cmake", "-S", "head", "-B", "build", "-DHEAD_THREADS=ON", "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror")
    call(tmp_path, "cmake", "--build", "build")
    features.tofile(tmp_path / "good")
    printed = call(tmp_path, "build/example", "good").stdout.decode()
    found = re.findall(r"channel (\d+) at location (\d+), value (\S+)", printed)
    for (best, location, logit), wanted in zip(found, interpreter.run(graph, features)[0], strict=True):
        assert wanted[int(location), int(best)] == wanted.max() == np.float32(logit)
    for data, complaint in ((features.ravel()[:-1], "cut short"), (features * 100, "far outside")):
        data.tofile(tmp_path / "bad")
        done = subprocess.run(["build/example", "bad"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 2 and complaint in done.stderr


def test_inexact_floating_point_is_refused(folder):
    done = subprocess.run(["cc", "-ffast-math", "-E", "head.c", "-o", os.devnull], cwd=folder, capture_output=True)
    assert done.returncode and b"defined to the bit" in done.stderr


BARE = """
#include "head.h"
static const head_input input[] = {%s};
static unsigned char workspace[HEAD_WORKSPACE];
static int32_t outputs[HEAD_LOCATIONS * (HEAD_CLASSES + 5)];
__attribute__((naked)) static void system_call(int a, void *b, size_t c, int number) {
    __asm__("push {r7, lr}; mov r7, r3; svc 0; pop {r7, pc}");
}
void _start(void) {
    head_runner runner;
    int32_t *boxes = outputs + HEAD_LOCATIONS * HEAD_CLASSES;
    head_init(&runner, workspace, sizeof workspace);
    head_run_integers(&runner, input, 0, outputs, boxes, boxes + 4 * HEAD_LOCATIONS);
    system_call(1, outputs, sizeof outputs, 4); /* write */
    system_call(0, 0, 0, 1); /* exit */
}
"""


def test_a_cortex_m_build_is_exact_with_no_float_and_no_heap(features, tmp_path):
    """qemu-user starts no M-profile processor, so a Cortex-A15 runs the Cortex-M4's Thumb-2 code."""
    need("arm-none-eabi-gcc", "qemu-arm")
    graph = integer_head(make_state("dim20"), features)
    emit(c, graph, tmp_path)
    gcc = ("arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", "-Os", "-DHEAD_INTEGER_ONLY")
    call(tmp_path, *gcc, "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-c", "head.c")
    needed = set(call(tmp_path, "arm-none-eabi-nm", "-uj", "head.o").stdout.split())
    assert needed <= {b"memcpy", b"memset", b"__aeabi_uldivmod"}
    values = interpreter.evaluate(graph, features[:1])
    offsets = re.search(r"head_input_offsets\[HEAD_CHANNELS\] = \{(.*?)\}", (tmp_path / "head.c").read_text(), re.S)
    stored = values[0] - np.array(re.findall(r"-?\d+", offsets[1]), int)
    (tmp_path / "bare.c").write_text(BARE % ",".join(map(str, stored.ravel())))
    call(tmp_path, *gcc, "-nostartfiles", "bare.c", "head.o", "-o", "bare")
    found = np.frombuffer(call(tmp_path, "qemu-arm", "-cpu", "cortex-a15", "bare").stdout, np.int32)
    wanted = [values[value].ravel() for value in graph.output_values]
    np.testing.assert_array_equal(found, np.concatenate(wanted))


@pytest.mark.parametrize("kind", KINDS[::3])
def test_the_workspace_does_not_grow_with_the_rows(kind):
    def workspace(rows):
        header = sources(integer_head(make_state(kind), None, (rows, 16)))["head.h"]
        return int(re.search(r"define HEAD_WORKSPACE (\d+)", header)[1])

    assert workspace(512) <= 1.25 * workspace(32)
