import json

import numpy as np
import pytest
import safetensors.numpy
from faults import refused_cheaply
from random_graphs import random_graph, random_network
from safetensors import safe_open

from hcompile import InputError
from hcompile.compiler import ir
from hcompile.compiler.ir import storage
from hcompile.compiler.ir.builder import Builder


def flattened(graph):
    fields = [(type(op), *vars(op).values()) for op in graph.ops]
    return [fields, graph.labels, [(name, *map(tuple, output)) for name, output in graph.outputs.items()]]


def saved_with(folder, change):
    path = folder / "graph.safetensors"
    path.write_bytes(storage.to_bytes(random_graph(3)))
    with safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["hcompile"])
    tensors = safetensors.numpy.load(path.read_bytes())
    change(header, tensors)
    path.write_bytes(safetensors.numpy.save(tensors, {"hcompile": json.dumps(header)}))
    return path


def test_random_graphs_come_back_exactly_and_save_to_the_same_bytes(tmp_path):
    kinds = set()
    for seed in range(20):
        graph, path = (random_graph, random_network)[seed % 2](seed), tmp_path / f"{seed}.safetensors"
        path.write_bytes(storage.to_bytes(graph))
        loaded = storage.load_graph(path)
        np.testing.assert_equal(flattened(loaded), flattened(graph))
        assert storage.to_bytes(loaded) == path.read_bytes()
        kinds |= set(map(type, graph.ops))
    assert kinds == set(ir.OPS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, _: header.update(format_version=4), "format version 4"),
        (lambda header, _: header["ops"][1].update(kind="Softmax"), "no op 'Softmax'"),
        (lambda header, _: header["ops"][0]["fields"].update(zero_point=1), "zero_point"),
        (lambda header, _: header["ops"][-1].update(inputs=[10**6]), "not an earlier value"),
        (lambda header, _: header["ops"][0]["fields"].update(grid=[10**5, 10**5]), "a side"),
        (lambda header, _: header["ops"][0]["fields"]["low"].update(shape=[10**6, 10**6]), "constants"),
        (lambda header, _: header["ops"][0]["fields"]["low"].update(shape=[1000]), "does not fit"),
        (lambda header, _: header["ops"].extend([header["ops"][-1]] * 20_000), "20,000 ops"),
        (lambda header, _: header["outputs"].update({"a-b": header["outputs"]["box_logs"]}), "the name of"),
        (lambda _, tensors: tensors.update({"0": tensors["0"] * np.nan}), "finite float32 scale"),
        (lambda _, tensors: tensors.pop("1"), "tensor 1"),
    ],
)
def test_a_damaged_graph_is_refused_by_cause(tmp_path, change, message):
    path = saved_with(tmp_path, change)
    with refused_cheaply(message):
        storage.load_graph(path)


def reuse_one_tensor(header, tensors):
    tensors["bits"] = np.zeros(2**20, np.uint8)
    channels = {"tensor": "bits", "shape": [2**23], "bits": 1}
    header["ops"] += [{"kind": "Select", "label": "", "inputs": [0], "fields": {"channels": channels}}] * 1000


def double_the_channels(header, _):
    for _ in range(60):
        header["ops"].append({"kind": "Concat", "label": "", "inputs": [len(header["ops"]) - 1] * 2, "fields": {}})


@pytest.mark.parametrize(("bomb", "message"), [(reuse_one_tensor, "constants"), (double_the_channels, "channels")])
def test_a_small_file_cannot_ask_for_much_memory(tmp_path, bomb, message):
    path = saved_with(tmp_path, bomb)
    with refused_cheaply(f": .*{message}"):
        storage.load_graph(path)


def test_what_could_not_be_loaded_is_not_saved(monkeypatch):
    monkeypatch.setattr(storage, "MAX_CONSTANTS", 10)
    with pytest.raises(InputError, match="10 constants"):
        storage.to_bytes(random_graph(0))


@pytest.mark.parametrize("length", [0, 7, 100, -1])
def test_a_truncated_file_is_refused(tmp_path, length):
    (tmp_path / "cut").write_bytes(storage.to_bytes(random_graph(0))[:length])
    with pytest.raises(InputError, match="cannot read the graph"):
        storage.load_graph(tmp_path / "cut")


def test_a_shared_matrix_is_stored_once_and_a_band_may_be_finer_than_the_input(tmp_path):
    graph = random_graph(0)
    weight = np.random.default_rng(0).integers(-128, 128, (4000, len(graph.input.scale)))

    def with_copies(count):
        ops = [ir.Dense((0,), weight.copy(), np.zeros(4000, int)) for _ in range(count)]
        return ir.Graph((*graph.ops, *ops), graph.labels + ("",) * count, graph.outputs)

    (tmp_path / "graph").write_bytes(thrice := storage.to_bytes(with_copies(3)))
    assert len(thrice) < len(storage.to_bytes(with_copies(1))) + 1000
    np.testing.assert_equal(flattened(storage.load_graph(tmp_path / "graph")), flattened(with_copies(3)))


def test_a_few_wide_rows_do_not_widen_the_others(tmp_path):
    random, one = np.random.default_rng(0), np.ones(64, np.float32)
    weight = np.vstack([random.integers(-1, 2, (30, 64)), random.integers(-64, 64, (2, 64))])
    builder = Builder()
    builder.add(ir.Input((), "features", (1, 1), one, np.zeros(64, int), np.full(64, 255), 0 * one, 255 * one))
    graph = builder.finish({"y": [ir.Part(builder.dense(0, weight), one[:32])]})
    (tmp_path / "graph").write_bytes(storage.to_bytes(graph))
    assert np.array_equal(storage.load_graph(tmp_path / "graph").ops[1].weight, weight)
    assert storage.weight_bytes(graph) == (30 * 2 + 2 * 7) * 64 // 8
    assert storage.weight_bytes(graph) in [x.size for x in safetensors.numpy.load_file(tmp_path / "graph").values()]
