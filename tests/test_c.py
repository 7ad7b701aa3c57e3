"""The C target as its users meet it: through load, the command line, CMake and a microcontroller's compiler."""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from c_programs import STRICT, call, each_path
from hardware_cases import follow_readme, renamed, small_head
from marks import mostly_slow, need
from random_graphs import random_graph
from reference import KINDS, emit, extreme_features, integer_head, make_state, mismatches

import hcompile
from hcompile.compiler.ir import interpreter
from hcompile.errors import InputError, RangeError, TargetError
from hcompile.outputs import files_in
from hcompile.runtime.artifact import read_artifact
from hcompile.targets.base import RunOptions
from hcompile.targets.c import backend as c
from hcompile.targets.c import standalone

pytestmark = pytest.mark.usefixtures("c_compiler")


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
    runner, wanted = c.start(folder, graph, RunOptions(threads=3), all_paths=True), interpreter.run(graph, features)
    for path in each_path(runner):
        assert mismatches(runner(features), wanted) == 0, path
        assert mismatches(runner(features[:1]), [each[:1] for each in wanted]) == 0, path


def built(folder):
    return standalone.Sources(folder).build()


@pytest.mark.parametrize("seed", mostly_slow(range(6, 36)))
def test_random_graphs_are_exact(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(standalone, "FLAGS", (*standalone.FLAGS, "-O0"))
    graph = random_graph(seed, ops=(6, 12, 24)[seed % 3])
    assert_exact_on_each_path(graph, extreme_features(graph, seed), tmp_path)


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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
def test_one_bad_feature_is_refused_by_load_and_by_c(folder, graph, features, bad):
    runner, features = c.start(folder, graph, RunOptions(threads=2), all_paths=True), features[:1]
    assert runner.library.outcome(features)[2] == 0
    features[0, -1, -1, -1] = bad
    for _ in each_path(runner):
        assert runner.library.outcome(features)[2] == -1
        np.testing.assert_equal(runner.with_extremes(features)[1][0, int(not np.signbit(bad)), -1], bad)
    with pytest.raises(ValueError, match="NaN or infinity, or lies far outside"):
        runner.library(features)
    with pytest.raises(RangeError if np.isfinite(bad) else InputError, match="image 0"):
        hcompile.load(folder)(features)


@pytest.mark.slow
def test_builds_are_kept_by_content(tmp_path):
    (first := tmp_path / "a").mkdir(), (second := tmp_path / "b").mkdir()
    for each in (first, second):
        emit(c, random_graph(0, ops=2), each)
    library = built(first)
    made = library.stat().st_ino
    assert built(second) == library and library.stat().st_ino == made
    with (second / "head_tables.inc").open("a") as file:
        file.write("#error changed\n")
    with pytest.raises(RuntimeError, match=r"b/head_tables\.inc.*changed"):
        built(second)
    assert not list(library.parent.glob(".*"))
    library.write_bytes(b"damaged")
    with pytest.raises(TargetError, match="delete it"):
        c.start(first, random_graph(0, ops=2), RunOptions(), all_paths=True)


def test_a_missing_compiler_or_source_is_named(folder, graph, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"head\.c"):
        c.start(tmp_path, graph, RunOptions())
    monkeypatch.setenv("CC", "no-such-compiler -m64")
    with pytest.raises(InputError, match="needs a C compiler, and no-such-compiler"):
        hcompile.load(folder)


@pytest.mark.slow
def test_running_imports_neither_torch_nor_the_emitter(folder):
    code = "import sys, hcompile; hcompile.load(sys.argv[1]); assert not {'torch', 'jinja2'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, folder], check=True)


def test_emitting_is_repeatable_and_users_text_never_becomes_code(tiny, folder, tmp_path):
    names = ['*/ #error "x" /*', "a\\", "??/", "%s%n", "é", "{{ 1 }}"]
    (tmp_path / "names.json").write_text(json.dumps(names))
    options = {"calib": tiny / "calib.npy", "activation": "gelu", "classes": tmp_path / "names.json"}
    named = hcompile.compile_head(tiny / "model.pt", "c", tmp_path / "c", **options)
    assert named.program.class_names == names
    (again := tmp_path / "again").mkdir()
    emit(c, read_artifact(folder).graph, again)
    for name in files_in(again):
        assert (named.folder / name).read_text() == (folder / name).read_text() == (again / name).read_text()


@pytest.mark.slow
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


@pytest.mark.slow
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
    offsets = re.search(
        r"head_input_offsets\[HEAD_CHANNELS\] = \{(.*?)\}", (tmp_path / "head_inputs.inc").read_text(), re.S
    )
    stored = values[0] - np.array(re.findall(r"-?\d+", offsets[1]), int)
    (tmp_path / "bare.c").write_text(BARE % ",".join(map(str, stored.ravel())))
    call(tmp_path, *gcc, "-nostartfiles", "bare.c", "head.o", "-o", "bare")
    found = np.frombuffer(call(tmp_path, "qemu-arm", "-cpu", "cortex-a15", "bare").stdout, np.int32)
    wanted = [values[value].ravel() for value in graph.output_values]
    np.testing.assert_array_equal(found, np.concatenate(wanted))


@pytest.mark.parametrize("kind", mostly_slow(KINDS[::3]))
def test_the_workspace_does_not_grow_with_the_rows(kind, tmp_path):
    def workspace(rows):
        emit(c, integer_head(make_state(kind), None, (rows, 16)), tmp_path)
        header = (tmp_path / "head.h").read_text()
        return int(re.search(r"define HEAD_WORKSPACE (\d+)", header)[1])

    assert workspace(512) <= 1.25 * workspace(32)


@pytest.mark.slow
def test_the_readme_builds_and_runs_the_example(tiny, graph, features, tmp_path):
    folder = hcompile.compile_head(tiny / "onnx", "c", tmp_path / "my head", prefix="mine").folder
    printed = follow_readme(folder, features[:2].astype(float), ("sh", 0))
    found = np.array(re.findall(r"value (\S+)", printed), np.float32)
    np.testing.assert_array_equal(found, interpreter.run(graph, features[:2])[0].max(axis=(1, 2)))


BOTH = """
#include <stdio.h>
#include "a/head.h"
#include "b/head.h"
#define RUN(p, P) do { \\
    static unsigned char workspace[2 * P##_WORKSPACE]; \\
    static float x[P##_CHANNELS * P##_CELLS], y[P##_LOCATIONS * P##_CLASSES]; \\
    p##_runner runner; \\
    if (!fread(x, sizeof x, 1, stdin) || p##_init(&runner, workspace, sizeof workspace)) return 1; \\
    if (p##_run(&runner, x, 1, y, NULL, NULL, NULL)) return 2; \\
    fwrite(y, sizeof y, 1, stdout); \\
    p##_close(&runner); \\
} while (0)
int main(void) {
    RUN(head, HEAD);
    RUN(test, TEST);
    return 0;
}
"""
PROJECT = """
cmake_minimum_required(VERSION 3.13)
project(both C)
add_subdirectory(a)
add_subdirectory(b)
add_executable(both both.c)
target_link_libraries(both head test_head)
"""


@pytest.mark.slow
def test_two_heads_link_into_one_program_each_with_its_own_options(tmp_path):
    need("cmake", "make")
    cases = [small_head("prototype", True), small_head("cofiber_linear", False, (6, 7), channels=5)]
    for name, prefix, (graph, _) in zip("ab", ("head", "test"), cases, strict=True):
        (tmp_path / name).mkdir()
        emit(c, graph, tmp_path / name, prefix=prefix)
    (tmp_path / "both.c").write_text(BOTH), (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    call(tmp_path, "cmake", "-B", "build", "-DTEST_THREADS=ON", "-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_C_FLAGS=-Werror")
    call(tmp_path, "cmake", "--build", "build")
    given = b"".join(features[0].tobytes() for _, features in cases)
    found = subprocess.run([tmp_path / "build/both"], input=given, capture_output=True, check=True).stdout
    assert found == b"".join(interpreter.run(graph, features[:1])[0].tobytes() for graph, features in cases)


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["MyHead_", "head_2"])
def test_load_takes_any_prefix(prefix, command, tiny, graph, features):
    assert command(tiny / "onnx", "--target", "c", "--prefix", prefix, "-o", "out")[0] == 0
    assert f"int {prefix.rstrip('_')}_run(" in Path("out/head.h").read_text()
    with hcompile.load("out", threads=2) as head:
        assert mismatches(head(features), interpreter.run(graph, features)) == 0


@pytest.mark.parametrize("prefix", ["", "2d", "my-head", "_head", "é", "a\n", "a b", "a" * 41])
def test_a_prefix_that_is_no_c_name_is_refused(prefix, command, tiny):
    status, _, error = command(tiny / "onnx", "--target", "c", "--prefix", prefix, "-o", "out")
    assert (status, "--prefix cannot be" in error, Path("out").exists()) == (2, True, False)


def test_no_prefix_makes_a_public_name_equal_an_inner_one(folder):
    code = "".join(re.sub(r"/\*.*?\*/", "", path.read_text(), flags=re.S) for path in folder.glob("head*[.n][ch]"))
    names = set(re.findall(r"(?<![\w.])(?<!struct )[A-Za-z]\w*(?![\w.])", code))
    public = {name for name in names if name.lower().startswith("head_")}
    endings = tuple(name[len("head") :] for name in public)
    assert len(public) > 30
    assert {name for name in names - public if name.endswith(endings)} == {"pthread_cond_init", "pthread_mutex_init"}


@pytest.mark.slow
@pytest.mark.parametrize("names", [("int", "runner", "NULL"), ("features", "head_run", "count"), ("main", "l", "u8")])
def test_outputs_may_have_any_name(names, tmp_path):
    emit(c, renamed(small_head("prototype", True)[0], "x", *names), tmp_path, prefix="own")
    call(tmp_path, "cc", *STRICT, "-DOWN_PORTABLE_ONLY", "head.c", "example.c")


@pytest.mark.slow
def test_the_cache_keeps_the_builds_that_were_used_last(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(standalone, "FLAGS", (*standalone.FLAGS, "-O0", "-DHEAD_PORTABLE_ONLY"))
    emit(c, random_graph(0, ops=2), tmp_path)
    source = (tmp_path / "head.c").read_text()

    def build(number):
        (tmp_path / "head.c").write_text(f"{source}/* {number} */")
        return built(tmp_path)

    first, second = build(1), build(2)
    monkeypatch.setattr(standalone, "CACHE_BYTES", 2.5 * first.stat().st_size)
    assert {build(1), build(3)} == set(first.parent.iterdir()) and not second.exists()
    monkeypatch.setattr(standalone, "CACHE_BYTES", 1)
    assert [build(2)] == list(first.parent.iterdir())
