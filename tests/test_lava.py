import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
from hardware_cases import as_class_logits
from lava_parts import assert_simulated_exactly
from pages import examples
from random_graphs import random_graph
from reference import (
    emit,
    extreme_features,
    features_like_a_backbone,
    integer_head,
    integer_input,
    make_state,
    mismatches,
)

import hcompile
from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.targets.base import RunOptions
from hcompile.targets.lava import backend as lava
from hcompile.targets.lava import loihi
from hcompile.targets.lava.building import read_network
from hcompile.targets.lava.bundle.simulator import LavaError, Simulator

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("seed", "stock_models"), [(3, True), (5, True), (7, True), (0, False), (1, False), (2, False)]
)
def test_random_graphs_are_exact(seed, stock_models, tmp_path):
    graph = random_graph(seed)
    steps = 1 + seed % graph.input.grid[0]
    assert_simulated_exactly(graph, extreme_features(graph, seed), tmp_path, stock_models, time_steps=steps)


@pytest.mark.parametrize(
    ("kind", "calibrated", "grid", "steps"),
    [
        ("prototype", False, (9, 7), 3),
        ("cofiber_linear", True, (4, 6), 24),
        ("box32", True, (9, 7), 3),
        ("dim20", False, (4, 8), 1),
    ],
)
def test_heads_are_exact_on_stock_models(kind, calibrated, grid, steps, tmp_path):
    features = features_like_a_backbone(3, grid=grid)
    graph = integer_head(make_state(kind), features if calibrated else None, grid)
    assert_simulated_exactly(
        graph, np.concatenate([features, extreme_features(graph)]), tmp_path, True, time_steps=steps
    )


@pytest.mark.parametrize("spikes", ["graded", "binary"])
def test_weights_biases_and_thresholds_at_their_edges(spikes, tmp_path):
    """One-hot inputs bring each weight back in its place; the last sum lands on either side of a threshold."""
    weight = np.array([[127, -128, 1], [-127, 255, -1], [-256, 0, 3], [1, 1, 1]])
    bias, threshold = np.array([32767, 32768, 131040, 0]), 2**24 + 1
    graph = integer_input(-1, 2, 3)
    gate = graph.add(
        ir.Threshold(
            (graph.add(ir.Dense((0,), weight[3:], np.array([threshold]))),), 0, np.array([threshold]), np.array([1])
        )
    )
    graph = as_class_logits(graph, graph.concat([graph.add(ir.Dense((0,), weight, bias)), gate]))
    features = np.concatenate([np.eye(3), -np.eye(3), np.zeros((1, 3))]).astype(np.float32)
    emit(lava, graph, tmp_path, spikes=spikes)
    with closing(lava.start(tmp_path, graph, RunOptions(stock_models=True))) as head:
        found = head(features[..., None, None])[0][:, 0]
    assert np.array_equal(found, np.column_stack([features @ weight.T + bias, [1, 1, 1, 0, 0, 0, 1]]))


@pytest.mark.parametrize("stock_models", [True, False])
def test_a_head_that_hears_none_of_its_inputs(stock_models, tmp_path):
    graph = integer_input(-9, 9, 2, (2, 2))
    graph.add(ir.Exponent((), 3))
    constant = graph.add(ir.Dense((0,), np.zeros((3, 2), np.int64), np.arange(3)))
    assert_simulated_exactly(
        as_class_logits(graph, graph.product(constant, constant)), np.ones((4, 2, 2, 2)), tmp_path, stock_models
    )


def test_an_output_whose_weights_cancel(tmp_path):
    graph = integer_input(-9, 9, 2, (2, 2))
    nothing = graph.add(ir.Sum((0, 0), np.array([[1, 1], [-1, -1]]), np.zeros(2, np.int64)))
    assert_simulated_exactly(as_class_logits(graph, nothing), np.ones((4, 2, 2, 2)), tmp_path, stock_models=True)


def test_probes_show_the_graphs_values(tmp_path):
    features = features_like_a_backbone(2)
    graph = integer_head(make_state("box32"), features)
    emit(lava, graph, tmp_path, time_steps=4)
    found, wanted = lava.trace(tmp_path, graph, features[:1]), interpreter.evaluate(graph, features[:1])
    assert len(found) > len(graph.ops) / 2
    assert all(np.array_equal(values, wanted[value]) for value, values in found.items())


@pytest.fixture(scope="module")
def emitted(tiny, tmp_path_factory):
    return hcompile.compile_head(tiny / "onnx", "lava", tmp_path_factory.mktemp("lava") / "model_lava")


@pytest.fixture
def folder(emitted, tiny, tmp_path):
    np.save(tmp_path / "features.npy", np.load(tiny / "features.npy")[:2])
    return shutil.copytree(emitted.folder, tmp_path / "model_lava")


def python(script, cwd, **options):
    return subprocess.run(
        [sys.executable, "-c", script], cwd=cwd, capture_output=True, text=True, timeout=300, **options
    )


def saved_outputs_are_exact(emitted, cwd):
    wanted = interpreter.run(emitted.program.graph, np.load(cwd / "features.npy"))
    return mismatches(list(np.load(cwd / "outputs.npz").values()), wanted) == 0


def test_the_readme_example_runs_on_stock_processes_and_runs_no_script_beside_it(emitted, folder, tmp_path):
    for place in (tmp_path, folder):
        (place / "my_training.py").write_text("open(__file__ + '.ran', 'w')")
    example = examples(folder / "README.md", "python")[0]
    ending = (
        "np.savez('outputs', class_logits, box_logs, centerness_logits)\n"
        "print({each.model_class.__module__.split('.')[0] for each in head.runtime._executable.proc_builders})\n"
        "import sys; assert 'hcompile' not in sys.modules and 'torch' not in sys.modules"
    )
    done = python(example + ending, tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() == "{'lava'}"
    assert saved_outputs_are_exact(emitted, tmp_path)
    assert not list(tmp_path.rglob("*.ran"))


BEHIND_CONNECTIONS = """
import numpy as np
from model_lava.process import VECTORISED_MODELS, Head
from lava.magma.core.run_conditions import RunSteps
from lava.magma.core.run_configs import Loihi2SimCfg
from lava.proc.io import sink, source
from lava.proc.sparse.process import Sparse
from scipy import sparse

features, head = np.load("features.npy"), HEAD
first, second = np.split(head.streams.encode(features)["features"], 2)
noise = np.ones((3, first.shape[1]), int) * (np.arange(first.shape[1]) < first.shape[1] - 1)
messages = np.concatenate([noise, first, noise, second])
steps = len(messages) + head.streams.latency + 1
half, rest = messages // 2, messages - messages // 2

connection = Sparse(weights=sparse.identity(half.shape[1], dtype=int, format="csr"), num_message_bits=24)
source.RingBuffer(data=half.T).s_out.connect(connection.s_in)
connection.a_out.connect(head.features)
source.RingBuffer(data=np.roll(rest, 1, axis=0).T[None].copy()).s_out.transpose((1, 0)).flatten().connect(head.features)
sinks = {port.name: sink.RingBuffer(shape=port.shape, buffer=steps) for port in head.out_ports}
for port in head.out_ports:
    port.connect(sinks[port.name].a_in)

try:
    head.run(RunSteps(steps), Loihi2SimCfg())
except ValueError as error:
    print(error)
head.run(RunSteps(steps), Loihi2SimCfg(select_tag="fixed_pt", exception_proc_model_map=MODELS))
found = {name: each.data.get().T for name, each in sinks.items()}
head.stop()
outputs = head.streams.decode(found)
np.savez("outputs", *outputs)
first_strip = found["class_logits_0"][4 + head.streams.latency].reshape(-1, outputs[0].shape[2])
assert np.array_equal(np.float32(first_strip) * head.scales["class_logits_0"], outputs[0][0, : len(first_strip)])
"""


@pytest.mark.parametrize(("head", "models"), [("Head()", "None"), ("Head(delay=2)", "VECTORISED_MODELS")])
def test_a_head_finds_late_images_among_noise_from_two_senders(head, models, tiny, tmp_path):
    streamed = hcompile.compile_head(tiny / "onnx", "lava", tmp_path / "model_lava", time_steps=16)
    np.save(tmp_path / "features.npy", np.load(tiny / "features.npy")[:2])
    done = python(BEHIND_CONNECTIONS.replace("=MODELS", f"={models}").replace("HEAD", head), tmp_path)
    assert done.returncode == 0 and "fixed_pt" in done.stdout, done.stderr
    assert ("delay has no effect" in done.stderr) == ("delay" in head)
    assert saved_outputs_are_exact(streamed, tmp_path)


# Lava's Loihi extension is not public. These take the arguments that lava.networks gives its adapters, and drop the
# sign's extension, which lava.networks.OutputVec puts back.
STAND_IN_ADAPTERS = """
import numpy as np
from lava.magma.core import run_configs
from lava.magma.core.decorator import implements, requires
from lava.magma.core.model.py.model import PyLoihiProcessModel
from lava.magma.core.model.py.ports import PyInPort, PyOutPort
from lava.magma.core.model.py.type import LavaPyType
from lava.magma.core.process.ports.ports import InPort, OutPort
from lava.magma.core.process.process import AbstractProcess
from lava.magma.core.resources import CPU
from lava.magma.core.sync.protocols.loihi_protocol import LoihiProtocol

run_configs.CLoihiProcessModel = type("CLoihiProcessModel", (), {})

class Adapter(AbstractProcess):
    def __init__(self, mask, shape):
        super().__init__(mask=mask)
        self.inp, self.out = InPort(shape=shape), OutPort(shape=shape)

@implements(proc=Adapter, protocol=LoihiProtocol)
@requires(CPU)
class Model(PyLoihiProcessModel):
    inp = LavaPyType(PyInPort.VEC_DENSE, np.int32)
    out = LavaPyType(PyOutPort.VEC_DENSE, np.int32)

    def run_spk(self):
        self.out.send(self.inp.recv() & self.proc_params["mask"])

def PyToNxAdapter(shape, num_message_bits):
    print("in", num_message_bits, flush=True)
    return Adapter(-1, shape)

def NxToPyAdapter(shape, num_message_bits):
    print("out", num_message_bits, flush=True)
    return Adapter(2**num_message_bits - 1, shape)
"""


def test_a_hardware_configuration_puts_an_adapter_at_each_port(emitted, folder, tmp_path):
    example = examples(folder / "README.md", "python")[0]
    script = example.replace("SimCfg", "HwCfg") + "np.savez('outputs', class_logits, box_logs, centerness_logits)"
    assert "needs Intel's Loihi extension" in python(script, tmp_path).stderr.splitlines()[-1]
    (package := tmp_path / "lava/proc/embedded_io").mkdir(parents=True)
    (package / "spike.py").write_text(STAND_IN_ADAPTERS)
    done = python(script, tmp_path)
    assert done.stdout.splitlines() == ["in 24"] + ["out 24"] * 10, done.stderr
    assert saved_outputs_are_exact(emitted, tmp_path)


def test_stock_models_run_the_layout_that_ships_and_vectorised_ones_the_quick_one(tmp_path, monkeypatch):
    features = features_like_a_backbone(2, grid=(4, 4))
    graph = integer_head(make_state("cofiber_linear"), features, (4, 4))
    monkeypatch.setattr(loihi, "BYTES_A_CORE", 900)
    emit(lava, graph, tmp_path)
    assert read_network(tmp_path).strips.steps > read_network(tmp_path, quick=True).strips.steps
    for stock_models, unused in ((True, "quick.npz"), (False, "network.npz")):
        kept = (tmp_path / unused).read_bytes()
        (tmp_path / unused).write_bytes(b"")
        with Simulator(tmp_path, stock_models) as head:
            assert mismatches(head(features), interpreter.run(graph, features)) == 0
        (tmp_path / unused).write_bytes(kept)


def test_an_older_lava_is_named(folder, tmp_path, monkeypatch):
    (tmp_path / "site/lava_nc-0.9.0.dist-info").mkdir(parents=True)
    (tmp_path / "site/lava_nc-0.9.0.dist-info/METADATA").write_text("Name: lava-nc\nVersion: 0.9.0\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    with pytest.raises(hcompile.TargetError, match=r"0\.9\.0 is installed"):
        hcompile.load(folder)


def test_the_script_runs_even_from_a_folder_named_lava(emitted, folder, tmp_path):
    folder.rename(tmp_path / "lava")
    subprocess.run(
        [sys.executable, "lava/run.py", "features.npy", "outputs.npz"], cwd=tmp_path, check=True, timeout=300
    )
    assert saved_outputs_are_exact(emitted, tmp_path)


def test_it_works_under_the_spawn_start_method(emitted, folder, tmp_path):
    done = python(
        "import multiprocessing, numpy, hcompile; multiprocessing.set_start_method('spawn')\n"
        "numpy.savez('outputs', *hcompile.load('model_lava')(numpy.load('features.npy')))\n"
        "import model_lava.process",
        tmp_path,
    )
    assert saved_outputs_are_exact(emitted, tmp_path)
    assert "Lava needs the fork start method" in done.stderr


class Family:
    """A worker's processes and their shared memory."""

    def __init__(self, pid):
        self.members = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        paths = {mapped.path for each in self.members for mapped in each.memory_maps()}
        self.memory = [Path(path) for path in paths if path.startswith("/dev/shm/psm_")]
        assert len(self.members) > 4 and self.memory

    def left_behind(self):
        for _ in range(300):
            left = [each for each in self.members if self._alive(each)] + [
                path for path in self.memory if path.exists()
            ]
            if not left:
                break
            time.sleep(0.1)
        return left

    @staticmethod
    def _alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and /dev/shm")


@linux_only
@pytest.mark.parametrize("fault", ["none", "child killed", "child stopped", "worker killed"])
def test_nothing_hangs_or_is_left_behind(fault, folder, tmp_path):
    simulator = Simulator(folder, patience=60)
    family = Family(simulator.process.pid)
    if fault == "none":
        simulator.close()
    else:
        family.members[0 if fault == "worker killed" else -2].send_signal(
            signal.SIGSTOP if "stop" in fault else signal.SIGKILL
        )
        with pytest.raises(LavaError, match=r"died|ended"):
            simulator(np.load(tmp_path / "features.npy"))
    assert not family.left_behind()


@linux_only
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_caller(ending, folder, tmp_path):
    script = (
        "import hcompile, numpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "head = hcompile.load('model_lava'); print(flush=True)\n"
        "while True: head(numpy.load('features.npy'))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as caller:
        caller.stdout.readline()
        family = Family(caller.pid)
        os.kill(caller.pid, ending)
    assert not family.left_behind()


def test_an_exception_in_a_process_model_is_reported(folder, tmp_path):
    model = folder / "vectorised.py"
    model.write_text(model.read_text().replace("def run_spk(self) -> None:", "def run_spk(self):\n        1 / 0"))
    with pytest.raises(hcompile.TargetError, match="ZeroDivisionError"):
        lava.start(folder, None, RunOptions())(np.load(tmp_path / "features.npy"))


def test_few_descriptors_give_a_result_or_a_prompt_error(folder, tmp_path):
    script = (
        "import resource, numpy, hcompile; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))\n"
        "print(len(hcompile.load('model_lava')(numpy.load('features.npy').repeat(100, 0))[0]))\n"
        "hcompile.load('model_lava', stock_models=True)"
    )
    done = python(script, tmp_path)
    assert done.stdout.strip() == "200"
    assert "Too many open files" in done.stderr.splitlines()[-1]


def test_a_failed_fetch_names_the_offline_way(folder, tmp_path):
    environment = {
        **os.environ,
        "HCOMPILE_LAVA": str(tmp_path / "empty"),
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(tmp_path),
    }
    done = python("import hcompile; hcompile.load('model_lava')", tmp_path, env=environment)
    assert "TargetError: pip could not fetch Lava" in done.stderr and "HCOMPILE_LAVA" in done.stderr
