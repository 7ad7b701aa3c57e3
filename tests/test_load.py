import json
import shutil

import numpy as np
import pytest
import torch
from faults import edited_json, python, refusal
from marks import need
from parity_cases import edited_copy
from reference import CLASSES, errors, forward, make_state, mismatches

import hcompile
from hcompile import InputError, RangeError
from hcompile.compiler.ir import interpreter
from hcompile.runtime.arrays import as_float32


@pytest.fixture(scope="module", params=["onnx-int8", "c"])
def head(request, tiny, tmp_path_factory):
    """The range is checked before ONNX Runtime runs, but from what the C head saw as it ran."""
    if request.param == "c":
        need("cc")
    artifact = hcompile.compile_head(tiny / "onnx", request.param, tmp_path_factory.mktemp("loaded"))
    with hcompile.load(artifact.folder, threads=1) as loaded:
        yield loaded


@pytest.fixture
def features(tiny):
    return np.load(tiny / "features.npy")[:3]


def test_a_loaded_head_is_the_integer_head_and_close_to_the_float_one(head, features):
    found = head(features)
    assert mismatches(found, interpreter.run(head.program.graph, features)) == 0
    assert max(errors(found, forward(make_state("box32"), features))) < 0.05


@pytest.mark.parametrize(
    "form",
    [np.float16, np.float64, np.asfortranarray, np.ndarray.tolist, lambda x: torch.tensor(x, requires_grad=True)],
)
def test_any_kind_of_array_gives_the_same_outputs(head, features, form):
    halves = features.astype(np.float16).astype(np.float32)
    assert mismatches(head(form(halves)), head(halves)) == 0


@pytest.mark.parametrize("flush", [False, True])
def test_every_float16_widens_to_the_bit(flush):
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    finite = every[np.isfinite(every)].reshape(2, -1).T
    cases = [(values, values.astype(np.float32, order="C").tobytes()) for values in (finite, every, every[0xFC00:][:1])]
    torch.set_flush_denormal(flush)
    try:
        assert all(as_float32(values).tobytes() == wanted for values, wanted in cases)
    finally:
        torch.set_flush_denormal(False)


def test_no_images_give_empty_outputs(head, features):
    assert [each.shape for each in head(features[:0])] == [(0, 126, CLASSES), (0, 126, 4), (0, 126)]
    assert head.detect(features[:0], []) == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: x * 100, RangeError, "image 2 .* far outside its calibrated range"),
        (lambda x: x / 100, RangeError, "image 2 .* far smaller than its calibrated range"),
        (lambda x: np.where(x == x.max(), np.nan, x), InputError, "image 2 hold NaN"),
        (lambda x: np.where(x == x.max(), -np.inf, x), InputError, "image 2 hold NaN or infinity"),
    ],
)
def test_features_that_would_give_a_wrong_result_are_refused(head, features, dtype, change, error, message):
    features[2] = change(features[2])
    with pytest.raises(error, match=message):
        head(features.astype(dtype))


def test_wrong_shapes_and_sizes_are_named(head, features):
    for call, message in [
        (lambda: head(features[0]), r"\[48, 8, 12\]"),
        (lambda: head(features.transpose(0, 2, 3, 1)), "takes features of 48 x 8 x 12 .* are 8 x 12 x 48"),
        (lambda: head([[1], [1, 2]]), "the features"),
        (lambda: head.detect(features, [(1, 1)]), "1 sizes for 3 images"),
        (lambda: head.detect(features[:2], (640, 480)), "width and a height"),
        (lambda: head.detect(features[:1], [(640, 0)]), "width and a height"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "format version 3"),
        ({"target": "tpu"}, "no target 'tpu'"),
        ({"bands": [[1, 10**6, 10**6]]}, "does not describe the graph"),
        ({"class_names": ["one"]}, "does not describe the graph"),
        ({"settings": {"grid": [8, 12], "stride": 0}}, "stride"),
    ],
)
def test_a_manifest_that_does_not_fit_is_refused(tiny, tmp_path, change, message):
    with edited_json(shutil.copytree(tiny / "onnx", tmp_path / "head") / "manifest.json") as manifest:
        manifest.update(change)
    with pytest.raises(InputError, match=message):
        hcompile.load(tmp_path / "head")


@pytest.mark.parametrize("name", ["manifest.json", "graph.safetensors", "model.onnx"])
def test_a_missing_file_is_named(tiny, tmp_path, name):
    (shutil.copytree(tiny / "onnx", tmp_path / "head") / name).unlink()
    with pytest.raises(InputError, match=name):
        hcompile.load(tmp_path / "head")


def test_a_swapped_model_is_refused_until_it_is_compiled_again(tiny, tmp_path, command):
    folder = edited_copy(tiny / "onnx", tmp_path / "head")
    with pytest.raises(InputError, match=r"model\.onnx has changed since it was compiled"):
        hcompile.load(folder)
    for line in (("run", folder, "--features", tiny / "features.npy"), ("inspect", folder), ("cost", folder)):
        assert "model.onnx has changed" in refusal(command(*line))
    hcompile.compile_head(tiny / "model.pt", "onnx-int8", folder, activation="gelu", grid=4)
    hcompile.load(folder).close()


@pytest.mark.slow
def test_running_an_artifact_imports_no_torch(tiny):
    script = """
import json, sys, hcompile
hcompile.run_head(sys.argv[1], features=sys.argv[2])
print(json.dumps(list(sys.modules)))
"""
    with python(script, tiny / "onnx", tiny / "features.npy") as process:
        modules = set(json.loads(process.communicate()[0]))
    assert modules & {"torch", "brevitas", "onnx", "matplotlib", "scipy", "onnxruntime"} == {"onnxruntime"}
