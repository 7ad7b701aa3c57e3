"""The network alone, stepped in numpy, which is quick enough for many graphs."""

import time
from fractions import Fraction

import numpy as np
import pytest
from fuzz import SAMPLES
from hardware_cases import as_class_logits
from lava_parts import assert_every_value_is_exact, widest_sum
from random_graphs import random_graph
from reference import emit, extreme_features, features_like_a_backbone, integer_head, integer_input, make_state

from hcompile.compiler import ir
from hcompile.errors import InputError
from hcompile.runtime.artifact import read_artifact
from hcompile.targets.lava import backend as lava
from hcompile.targets.lava import encoding
from hcompile.targets.lava.binary import BinaryMapper
from hcompile.targets.lava.building import build_network, graded_links, make_strips, read_network
from hcompile.targets.lava.bundle import wiring
from hcompile.targets.lava.bundle.streams import Streams
from hcompile.targets.lava.grouping import assign_groups

CODES = (encoding.Code(2, Fraction(1)), encoding.NON_ADJACENT, encoding.RADIX_4, encoding.Code(8, Fraction(4, 7)))


def convolution_and_max_pool():
    random, graph = np.random.default_rng(0), integer_input(-128, 127, 3, (6, 5))
    x = 0
    for _ in range(2):
        shifted = []
        for offsets in np.ndindex(3, 3):
            at = [np.arange(side)[:, None] + offset - 1 for side, offset in zip((6, 5), offsets, strict=True)]
            taps = [part for i in at for part in (i.clip(0, len(i) - 1), ((i >= 0) & (i < len(i))).astype(np.int64))]
            shifted.append(graph.add(ir.Resample((x,), *taps)))
        x = graph.requantize(graph.dense(graph.concat(shifted), random.integers(-127, 128, (3, 27))), 9, -20, 100)
    excess = graph.requantize(graph.sum([(1, shifted[0]), (-1, x)]), 0, 0, 255)
    return as_class_logits(graph, graph.dense(graph.sum([(1, x), (1, excess)]), random.integers(-127, 128, (2, 3))))


def assert_connections_add_up(network):
    """To the layers' own weights, in parts that Lava neither clips nor truncates."""
    assign_groups(network)
    homes, random = wiring.group_layers(network), np.random.default_rng(0)
    sent = {group: random.integers(-9, 10, group.size) for group in homes.values()}
    for group in sent:
        found = np.zeros((2, group.size), np.int64)
        for route, blocks in wiring.connections_into(group, homes).items():
            weights = wiring.expand(route, blocks)
            low, high = {"MIXED": (-127, 127), "EXCITATORY": (1, 127), "INHIBITORY": (-127, -1)}[route.sign]
            assert ((low <= weights.data) & (weights.data <= high)).all()
            found[route.dendrite] += (weights @ sent[route.source]) << max(route.exponent, 0)
        for layer in group.starts:
            for drive, current in zip(layer.drives, found, strict=False):
                wanted = np.zeros(layer.shape, np.int64)
                for each in drive.synapses:
                    x = homes[each.source].split(sent[homes[each.source]])[each.source]
                    for factor in each.factors:
                        x = np.tensordot(x, factor.toarray(), (0, 1))
                    wanted += x
                if layer.constant:
                    wanted += drive.bias[:, None] * sent[homes[layer.constant]]
                assert np.array_equal(group.split(current)[layer], wanted)


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(k, marks=pytest.mark.slow) for k in range(3, 12))])
def test_random_graphs_with_graded_spikes(seed):
    graph = random_graph(seed)
    rows, columns = graph.input.grid
    network = build_network(graph, "graded", 1 + seed % rows if seed % 3 else rows * (1 + seed % columns))
    assert_every_value_is_exact(graph, network, extreme_features(graph, seed)[[0, 1, 5]])
    assert_connections_add_up(network)


@pytest.mark.parametrize("seed", [1, *(pytest.param(k, marks=pytest.mark.slow) for k in range(2, 5))])
def test_random_graphs_with_binary_spikes(seed):
    graph = random_graph(seed, ops=6)
    network = build_network(graph, "binary", 1 + seed % graph.input.grid[0])
    assert_every_value_is_exact(graph, network, extreme_features(graph, seed)[[0, 5]])


@pytest.mark.parametrize(
    ("spikes", "steps"),
    [("graded", 1), ("graded", 4), ("graded", 30), pytest.param("binary", 12, marks=pytest.mark.slow)],
)
def test_convolutions_and_maxima(spikes, steps):
    graph = convolution_and_max_pool()
    network = build_network(graph, spikes, steps)
    assert_every_value_is_exact(graph, network, extreme_features(graph)[[0, 5]])
    assert_connections_add_up(network)
    assert spikes == "graded" or not graded_links(network)


def test_a_convolution_needs_no_neurons_for_its_shifted_copies():
    assert max(layer.shape[2] for layer in build_network(convolution_and_max_pool(), "graded", 3).layers) <= 4


@pytest.mark.slow
def test_the_all_binary_form_whose_cost_is_quoted_is_exact():
    features = features_like_a_backbone(8, 4, (2, 2))
    graph = integer_head(make_state("linear", 4, 2, bands=1), features, (2, 2))
    network = BinaryMapper(graph, make_strips(graph, 1), widest_product=64).run()
    assert not graded_links(network)
    assert_every_value_is_exact(graph, network, features[:2])


@pytest.mark.parametrize("code", CODES)
@pytest.mark.parametrize(("low", "high"), [(-128, 127), (0, 255), (5, 77), (-300, -171), (-1, 0), (-43, 11)])
def test_gates_encode_and_clip_every_number(code, low, high):
    graph = integer_input(-640, 640, 1, (32, 40))
    clipped = graph.requantize(0, 1, low, high)
    graph = as_class_logits(graph, graph.dense(clipped, np.array([[1], [-127]])))
    network = BinaryMapper(graph, make_strips(graph, 1), code, code).run()
    assert not graded_links(network)
    assert_every_value_is_exact(graph, network, np.arange(-640, 640).reshape(1, 1, 32, 40))


@pytest.mark.parametrize("limits", [(-5, 5), (2**22 - 9, 2**22), (-(2**22), 1 - 2**22)])
@pytest.mark.parametrize("spikes", ["graded", "binary"])
def test_clipping_sums_near_the_limit(spikes, limits):
    graph = integer_input(-(2**16), 2**16, 1, (1, 9))
    clipped = graph.requantize(graph.sum([(2**14 - 1, 0)]), 7, *limits)
    graph = as_class_logits(graph, graph.dense(clipped, np.array([[1], [-1]])))
    features = np.array([-65536, -32770, -32769, -1, 0, 1, 32769, 32770, 65536]).reshape(1, 1, 1, 9)
    assert_every_value_is_exact(graph, build_network(graph, spikes), features)


@pytest.mark.parametrize("spikes", ["graded", "binary"])
@pytest.mark.parametrize("seed", range(3))
def test_no_neuron_is_wider_than_its_layer_says(spikes, seed):
    graph = random_graph(seed, ops=6)
    assert widest_sum(build_network(graph, spikes, 1), extreme_features(graph, seed)) > 8


@pytest.mark.parametrize("limits", [(-(2**22), 2**22), (2**21, 2**22), (-(2**22), -9), (-(2**23) + 1, 2**20)])
def test_clips_and_thresholds_of_a_24_bit_value_stay_within_24_bits(limits):
    graph = integer_input(-127, 127, 1, (15, 17))
    wide = graph.sum([(2**16, 0)])
    stairs = graph.add(ir.Threshold((wide,), 3, np.array([-(2**29), -(2**22), 0, 1, 2**22, 2**29]), np.arange(1, 7)))
    graph = as_class_logits(graph, graph.concat([graph.requantize(wide, 0, *limits), stairs]))
    network, features = build_network(graph), np.arange(-127, 128).reshape(1, 1, 15, 17)
    assert_every_value_is_exact(graph, network, features)
    assert widest_sum(network, features) == max(layer.bits for layer in network.layers) == 24


def test_a_value_waits_where_it_is_smallest():
    graph = integer_input(-9, 9, 100)
    late = graph.dense(0, np.ones((1, 100), np.int64))
    for _ in range(5):
        late = graph.requantize(graph.sum([(3, late)]), 0, 0, 50)
    squares = graph.dense(graph.product(0, 0), np.ones((1, 100), np.int64))
    network = build_network(as_class_logits(graph, graph.sum([(1, late), (1, squares)])))
    assert network.latency > 5 and [layer.kind for layer in network.layers if layer.size == 100] == ["port", "square"]


def test_every_band_of_every_output_has_a_port_and_all_have_one_latency():
    network = build_network(integer_head(make_state("box32", bands=2)), "graded", 2)
    ports = {layer.name: layer.latency for layer in network.layers if layer.name and layer.drives}
    names = [f"{name}_{band}" for name in ("class_logits", "box_logs", "centerness_logits") for band in range(2)]
    assert ports == dict.fromkeys([*names, "start"], network.latency)
    assert {layer.name for layer in network.layers if not layer.drives} == {"features", "exponent"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([0, 0, 0, 0], "no image"),
        ([1, 1, 1, 1], "out of step"),
        ([2, 2, 0, 0], "before the last had ended"),
        ([0, 2, 0, 2], "run 1 more time steps, or keep the first 3"),
    ],
)
def test_messages_that_hold_no_whole_images_are_refused(flags, words):
    graph = integer_input(-9, 9, 2, (2, 2))
    graph.add(ir.Exponent((), 3))
    with pytest.raises(ValueError, match=words):
        Streams(build_network(as_class_logits(graph, 0), "graded", 2)).decode({"start": np.array(flags)[:, None]})


def test_a_version_2_network_means_what_its_graph_does():
    graph = read_artifact(SAMPLES / "head").graph
    assert_every_value_is_exact(graph, read_network(SAMPLES.with_name("v2")), extreme_features(graph)[:2])


def test_the_input_code_has_the_fewest_spikes_that_signed_powers_of_two_allow():
    fewest, reached = {0: 0}, {0}
    for count in range(1, 6):
        reached = {x + sign * 2**bit for x in reached for bit in range(10) for sign in (1, -1)}
        fewest |= dict.fromkeys(reached - set(fewest), count)
    numbers = np.arange(-255, 256)
    spikes = np.concatenate(encoding.encode(encoding.NON_ADJACENT.digits(-255, 255), numbers), axis=1).sum(axis=1)
    assert spikes.tolist() == [fewest[x] for x in numbers]


@pytest.mark.parametrize("spikes", ["graded", pytest.param("binary", marks=pytest.mark.slow)])
def test_emitting_again_later_gives_the_same_bytes(spikes, tmp_path, monkeypatch):
    graph, contents = convolution_and_max_pool(), []
    for now in (1e9, 2e9):
        monkeypatch.setattr(time, "time", lambda now=now: now)
        (folder := tmp_path / str(now)).mkdir()
        emit(lava, graph, folder, spikes=spikes)
        contents.append({path.name: path.read_bytes() for path in folder.iterdir()})
    assert contents[0] == contents[1]


@pytest.mark.parametrize("steps", [7, 36])
def test_steps_that_cannot_cut_the_grid_are_refused(steps):
    with pytest.raises(InputError, match="6 rows, or a multiple of them up to 30"):
        build_network(convolution_and_max_pool(), "graded", steps)
