import itertools
import re
import shutil

import numpy as np
import pytest
import torch
from fuzz import SAMPLES
from lava_parts import assert_every_value_is_exact, built_parts, connections, neurons, widest_sum
from reference import CHANNELS, extreme_features, features_like_a_backbone, integer_head, make_state

import hcompile
from hcompile.compiler import ir
from hcompile.runtime.artifact import read_artifact
from hcompile.targets.lava import Options
from hcompile.targets.lava import backend as lava
from hcompile.targets.lava.activity import synaptic_operations
from hcompile.targets.lava.building import build_network, read_network
from hcompile.targets.lava.bundle.network import load
from hcompile.targets.lava.bundle.streams import Streams
from hcompile.targets.lava.bundle.wiring import blocks_into
from hcompile.targets.lava.cost import count_cost
from hcompile.targets.lava.playback import play


def emitted_parts(graph, settings, folder):
    folder.mkdir()
    lava.emit(graph, None, settings, folder)
    return built_parts(folder)


class Fire(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def forward(self, first, second=1):
        if self.kind == "LIF":
            return first + 1
        return first.relu() if self.kind == "GradedReluVec" else first * second


class Replica(torch.nn.Module):
    """One time step of the processes that Lava built, in layers that NeuroBench can watch."""

    def __init__(self, parts):
        super().__init__()
        self.parts, self.layers, self.time = parts, torch.nn.ModuleDict(), 0
        self.sent = {name: torch.zeros(1, part["size"]).double() for name, part in parts.items()}
        for name, part in parts.items():
            if part["class"] == "Sparse":
                self.layers[name] = torch.nn.Linear(*part["weights"].shape[::-1], bias=False)
                self.layers[name].weight.data = torch.tensor(part["weights"].toarray()).double()
            elif part["class"] != "RingBuffer":
                self.layers[name] = Fire(part["class"])

    @torch.no_grad()
    def forward(self, message):
        for kinds in (["RingBuffer"], ["GradedVec", "GradedReluVec", "ProdNeuron", "LIF"], ["Sparse"]):
            for name, part in ((name, part) for name, part in self.parts.items() if part["class"] in kinds):
                heard = [
                    sum((self.sent[source] for source in port), torch.zeros(1, 1).double()) for port in part["inputs"]
                ]
                if part["class"] == "RingBuffer":
                    column = torch.tensor(part["data"][:, self.time % part["data"].shape[1]])[None].double()
                    self.sent[name] = message if name == "features" else column
                elif part["class"] == "Sparse":
                    spikes = heard[0] if part["num_message_bits"] else (heard[0] != 0).double()
                    self.sent[name] = (self.layers[name](spikes) * 2.0 ** part["exponent"]).floor()
                else:
                    self.sent[name] = self.layers[name](*heard)
        self.time += 1


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "spikes"), [("linear", "graded"), ("cofiber_linear", "binary")])
def test_activity_is_what_neurobench_counts(kind, spikes, tmp_path):
    metrics = pytest.importorskip("neurobench.metrics.workload", reason="needs the neurobench package")
    from neurobench.models import TorchModel

    features = features_like_a_backbone(8, 3, (2, 2))
    graph = integer_head(make_state(kind, 3, 2, bands=2), features, (2, 2))
    settings = Options(spikes=spikes, time_steps=1)
    replica = Replica(emitted_parts(graph, settings, tmp_path / "head"))
    streams = Streams(load(tmp_path / "head" / "network.npz"))
    messages = torch.tensor(streams.encode(features[:2])["features"]).double()[:, None]
    for step in range(2 * streams.latency):  # two images in turn, until the pipeline is full
        replica(messages[step % 2])
    model = TorchModel(replica)
    model.add_activation_module(Fire)
    model.register_hooks()
    for message in messages:
        model(message)
    sparsity = metrics.ActivationSparsity()(model, None, None)
    operations = metrics.SynapticOperations()(model, None, (messages,))

    found = count_cost(graph, settings, features[:2]).activity
    assert found.activation_sparsity == pytest.approx(sparsity) and 0 < sparsity < 1
    assert (found.accumulates, found.multiply_accumulates) == (
        operations["Effective_ACs"],
        operations["Effective_MACs"],
    )
    assert found.input_spikes == messages.count_nonzero() / 2
    assert found.spikes - found.input_spikes == pytest.approx((1 - sparsity) * found.neuron_updates)


@pytest.mark.slow
def test_counts_are_those_of_the_processes_that_lava_builds(tmp_path):
    graph, settings = integer_head(make_state("box32"), features_like_a_backbone(4)), Options(time_steps=4)
    parts, layout = emitted_parts(graph, settings, tmp_path / "head"), count_cost(graph, settings).emitted
    assert layout.synapses == sum(part["weights"].nnz for part in connections(parts))
    assert layout.neurons == sum(part["size"] for part in neurons(parts))
    on_the_host = {name: part["size"] for name, part in parts.items() if part["class"] == "RingBuffer"}
    assert on_the_host == {"features": layout.from_host} and layout.from_host == layout.copies * CHANNELS + 1


def test_a_pruned_weight_costs_no_synapse_and_no_operation():
    state, features = make_state("prototype"), features_like_a_backbone(4)
    pruned = state | {"cls_weight": state["cls_weight"] * (torch.arange(state["cls_weight"].shape[1]) % 3 == 0)}
    stored = []
    for graph in (integer_head(state, features), integer_head(pruned, features)):
        weights = np.concatenate([op.weight for op in graph.ops if isinstance(op, ir.Dense)]) != 0
        stored.append(weights.sum())
        one_copy = count_cost(graph, Options(spikes="binary")).layouts[-1]
        wires = build_network(graph, "binary").inputs[0].layer.shape[0]
        # A bias takes a synapse for each of its 7-bit digits, and the flag takes one.
        assert one_copy.copies == 1 and 1 <= one_copy.synapses - wires * weights.sum() <= 4 * len(weights) + 1
        firing = graph.input_format.quantize(features)[0] != 0
        others = 6 * len(weights) * firing[0, ..., 0].size  # each sum has a bias, and goes on to its output neuron
        assert 0 <= synaptic_operations(graph, features) - (firing @ weights.sum(axis=0)).sum() / 4 <= others
    assert stored[1] <= stored[0] - 0.6 * state["cls_weight"].numel()


def test_pruning_saves_synapses_behind_a_norm_too():
    state, features = make_state("linear", classes=40), features_like_a_backbone(4)
    keep = torch.rand(state["cls_weight"].shape, generator=torch.Generator().manual_seed(0)) < 0.3
    networks = (
        build_network(integer_head(each, features), "graded", 1)
        for each in (state, state | {"cls_weight": state["cls_weight"] * keep})
    )
    full, pruned = (
        sum(x.synapses for layer in each.layers for x in blocks_into(layer) if x.source is not layer.constant)
        for each in networks
    )
    # The mean is then a correction of its own, which takes a few synapses for each class.
    assert full - pruned > 0.8 * (96 + 24 + 6) * int((~keep).sum())


@pytest.fixture(scope="module")
def large():
    return integer_head(make_state("cofiber_linear", 256, 80), features_like_a_backbone(2, 256, (32, 32)), (32, 32))


@pytest.mark.slow
def test_the_partition_keeps_every_limit_and_wastes_no_core(large):
    cost = count_cost(large, Options())
    for layout in cost.layouts:
        counts, synapses, memory = np.array(layout.partition).T
        assert (counts.sum(), synapses.sum(), memory.sum()) == (layout.neurons, layout.synapses, layout.bytes)
        assert counts.max() <= 8192 and memory.max() <= 192 * 1024 and (memory >= 3 * synapses + 8 * counts).all()
        assert ((counts == 8192) | (memory > 192 * 1024 - 3 * layout.largest_fan_in - 16))[:-1].all()
    copied, streamed = cost.layouts[0], cost.layouts[-1]
    assert (copied.steps, copied.copies, streamed.steps, streamed.copies) == (1, 1024, 1024, 1)
    assert cost.fits and cost.chosen is cost.emitted and cost.emitted.cores <= 120
    halved = count_cost(large, Options(time_steps=cost.emitted.steps // 2))
    assert halved.emitted.cores > 120 and not halved.fits and halved.chosen.steps == cost.emitted.steps
    assert count_cost(large, Options(), chips=copied.chips).chosen.steps == 1


def test_compiling_says_when_the_layout_does_not_fit_and_its_advice_works(large, tmp_path):
    def notes(**options):
        lava.emit(large, None, Options(**options), tmp_path)
        return lava.notes(large, Options(**options), tmp_path)

    (note,) = notes(time_steps=1)
    assert re.search(r"does not fit .* at --time-steps 1, .* cores, which is \d+ chips", note)
    assert notes(time_steps=int(re.search(r"--time-steps (\d+) has room", note)[1])) == notes() == []


def test_a_folder_is_costed_as_it_was_emitted(tmp_path):
    """The first format took its biases from the host."""
    shutil.copy(SAMPLES / "network.npz", tmp_path)
    graph, network = read_artifact(SAMPLES / "head").graph, read_network(tmp_path)
    old, new = (count_cost(graph, Options(), folder=folder).emitted for folder in (tmp_path, None))
    assert old.from_host > 2 * new.from_host and old.neurons == sum(x.size for x in network.layers if x.drives)
    assert_every_value_is_exact(graph, network, extreme_features(graph)[:2])


@pytest.mark.slow
def test_a_head_that_does_not_fit_is_told_why():
    features = features_like_a_backbone(2, 1024, (1, 1))
    many_classes = integer_head(make_state("prototype", 1024, 600), features, (1, 1))
    assert count_cost(many_classes, Options()).fits
    cost = count_cost(many_classes, Options(spikes="binary"))
    assert not cost.fits and "MiB of synapses" in str(cost) and "there are 120" in str(cost)
    assert "no number of steps has room; --spikes graded takes far less" in str(cost)
    many_channels = integer_head(make_state("prototype", 4800, 1), None, (1, 1))
    assert "a core holds 65,536" in str(count_cost(many_channels, Options(spikes="binary")))


@pytest.mark.parametrize("spikes", ["graded", pytest.param("binary", marks=pytest.mark.slow)])
def test_a_head_compiled_for_24_bits_has_no_wider_neuron(spikes):
    features = features_like_a_backbone(4, grid=(4, 4))
    narrow = integer_head(make_state("box32"), features, (4, 4), accumulator_bits=24)
    network = build_network(narrow, spikes, 1)
    assert widest_sum(network, [*features, *extreme_features(narrow)]) > 20
    # A gate that encodes a 24-bit number holds its distance from a digit, which can take a bit more.
    wide = {(layer.kind, layer.bits) for layer in network.layers if layer.bits > 24}
    assert wide <= ({("gate", 25)} if spikes == "binary" else set())
    steps = itertools.islice(play(network, [*features, *extreme_features(narrow)]), 14 + network.latency)
    assert 2**20 < max(np.abs(sent.astype(np.int64)).max() for step in steps for sent in step.values()) <= 2**23


def test_a_head_with_wider_neurons_does_not_fit_and_its_layers_are_named():
    (reason,) = hcompile.cost_head(SAMPLES / "head").objections
    assert re.search(r"neurons in band0/.* bits.*--accumulator-bits 24", reason) and "%" not in reason
    assert hcompile.cost_head(SAMPLES / "model.pt", accumulator_bits=24).fits


@pytest.mark.slow
def test_the_command(command, tiny):
    status, out, _ = command("cost", tiny / "onnx", "--features", tiny / "features.npy", "--limit", 2)
    assert status == 0
    assert all(words in out for words in ("no chip ran it", "24 bits", "on 2 images", "rough estimate", "Davies"))
    status, out, _ = command("cost", tiny / "model.pt", "--activation", "gelu", "--grid", 4)
    assert status == 0 and "Give --features" in out


@pytest.mark.slow
def test_a_binary_report_lists_the_graded_links_and_prices_them():
    features = features_like_a_backbone(8, 4, (2, 2))
    cost = count_cost(integer_head(make_state("linear", 4, 2, bands=1), features, (2, 2)), Options(spikes="binary"))
    assert cost.all_binary.synapses > cost.emitted.synapses
    assert cost.graded_links and all(cost.labels[link.target] in str(cost) for link in cost.graded_links)
    assert not re.search(r"%\d", str(cost))


def test_bad_input_is_refused(tiny):
    features = np.load(tiny / "features.npy")
    for options, words in [
        ({"features": features * 100}, "calibrated range"),
        ({"features": features * np.nan}, "NaN"),
        ({"features": features[:, :5]}, "takes features of"),
        ({"features": features, "limit": 0}, "--limit"),
        ({"chips": 0}, "--chips"),
        ({"weight_bits": 4}, "already compiled"),
    ]:
        with pytest.raises(hcompile.InputError, match=words):
            hcompile.cost_head(tiny / "onnx", **options)
