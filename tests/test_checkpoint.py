import argparse
import datetime
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from faults import refused_cheaply
from reference import GRID, KINDS, features_like_a_backbone, forward, make_state

import hcompile
from hcompile import InputError
from hcompile.compiler.frontend.head import read_head

GELU = {"activation": "gelu"}
# Exact in float16 and in bfloat16, so that every form holds the same numbers.
STATE = {name: ((tensor * 32).round() / 32).bfloat16().float() for name, tensor in make_state("dim20").items()}
FEATURES = features_like_a_backbone(2)


def float_head(path, grid=GRID, **settings):
    return read_head(path, GELU | settings).on_grid(grid)[0]


def test_every_real_head_gives_its_expected_outputs(shared):
    paths = sorted(shared.glob("heads/*/*.pt"))
    assert len(paths) == 13
    for path in paths:
        folder = shared / "heads/expected" / path.parent.name
        features, expected = np.load(folder / "features.npy"), np.load(folder / f"{path.stem}.npz")
        outputs = float_head(path, features.shape[2:])(features)
        for name, found in zip(("class_logits", "box_logs", "centerness_logits"), outputs, strict=True):
            np.testing.assert_allclose(found, expected[name], atol=1e-4, err_msg=f"{path} {name}")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("grid", "bands", "classes"), [((8, 12), 3, 1), ((37, 37), 5, 4), ((5, 7), 2, 9)])
def test_any_grid_bands_and_classes_equal_a_plain_forward_pass(tmp_path, kind, grid, bands, classes):
    state, features = make_state(kind, 24, classes, bands), features_like_a_backbone(3, 24, grid)
    torch.save(state, tmp_path / "model.pt")
    found = float_head(tmp_path / "model.pt", grid, activation="relu")(features)
    for ours, theirs in zip(found, forward(state, features, F.relu), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4)


def prefixed(prefix):
    return {prefix + name: tensor for name, tensor in STATE.items()}


def after_training(key):
    optimiser = torch.optim.AdamW([weight := torch.ones(3, requires_grad=True)])
    weight.sum().backward()
    optimiser.step()
    return {
        key: STATE,
        "optimizer": optimiser.state_dict(),
        "args": argparse.Namespace(lr=1e-3, data=Path("data")),
        "loss": torch.tensor(0.5),
        "mAP": np.float64(0.05),
        "random": np.random.get_state(),
        "torch": torch.__version__,
        "when": datetime.datetime(2020, 1, 1),
    }


def pruned_by_torch():
    state = dict(STATE)
    weight = state.pop("cls_weight")
    return state | {"cls_weight_orig": torch.where(weight == 0, -7, weight), "cls_weight_mask": (weight != 0).float()}


def deflated(path):
    torch.save(STATE, path)
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)


CONTENTS = {
    **{key: after_training(key) for key in ("state_dict", "model", "head")},
    **{prefix: prefixed(prefix) for prefix in ("module.", "_orig_mod.", "head.", "module._orig_mod.box_head.")},
    "nested": {"model": {"backbone": {"x": torch.ones(1)}, "head": STATE}},
    "with its backbone": prefixed("model.head.") | {"model.backbone.pos_embed": torch.ones(1, 5, 48)},
    "float16": {name: tensor.half() for name, tensor in STATE.items()},
    "bfloat16": {name: tensor.bfloat16() for name, tensor in STATE.items()},
    "parameters": {name: torch.nn.Parameter(tensor) for name, tensor in reversed(STATE.items())},
    "pruned": pruned_by_torch(),
    "sparse": STATE | {"cls_weight": STATE["cls_weight"].to_sparse()},
    "convolutions": {name: tensor[..., None, None] if tensor.ndim == 2 else tensor for name, tensor in STATE.items()},
}
SAVERS = {
    **{f"{name}.ckpt": lambda path, each=each: torch.save(each, path) for name, each in CONTENTS.items()},
    "legacy.pth": lambda path: torch.save(after_training("model"), path, _use_new_zipfile_serialization=False),
    "deflated.pt": deflated,
    "a.safetensors": lambda path: safetensors.torch.save_file(STATE, path),
    "a.npz": lambda path: np.savez(path, **{n: t.numpy().astype(">f4") for n, t in STATE.items()}, names=["cat"]),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    torch.save(STATE, folder / "model.pt")
    return folder / "model.pt"


@pytest.mark.parametrize("name", SAVERS)
def test_every_way_of_saving_gives_the_same_float_program(tmp_path, clean, name):
    SAVERS[name](tmp_path / name)
    found, wanted = float_head(tmp_path / name), float_head(clean)
    assert (found.labels, found.outputs) == (wanted.labels, wanted.outputs)
    np.testing.assert_equal([vars(op) for op in found.ops], [vars(op) for op in wanted.ops])
    assert read_head(tmp_path / name, GELU).origin.parameters == sum(tensor.numel() for tensor in STATE.values())


def test_and_so_the_same_model(tmp_path, clean):
    torch.save({"model": {f"module.{n}": t.half() for n, t in reversed(pruned_by_torch().items())}}, tmp_path / "a.pt")
    for path, name in ((clean, "clean"), (tmp_path / "a.pt", "worn")):
        hcompile.compile_head(path, "onnx-int8", tmp_path / name, calib=FEATURES, **GELU)
    assert (tmp_path / "clean/model.onnx").read_bytes() == (tmp_path / "worn/model.onnx").read_bytes()


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("zipped", [True, False])
def test_no_pickled_code_runs(tmp_path, zipped):
    path, witness = tmp_path / "model.pt", tmp_path / "witness"
    for content in (
        torch.nn.Linear(2, 2),
        STATE | {"x": Calls(os.mkdir, str(witness))},
        Calls(open, str(witness), "w"),
    ):
        torch.save(content, path, _use_new_zipfile_serialization=zipped)
        with pytest.raises(InputError, match=r"pickled .*(Linear|mkdir|open).*state_dict\(\)"):
            float_head(path)
    assert not witness.exists()


def test_numpy_objects_beside_the_weights_are_not_even_built(tmp_path):
    torch.save({"model": STATE, "x": Calls(np.ndarray, "no shape at all")}, tmp_path / "model.pt")
    assert read_head(tmp_path / "model.pt", GELU).on_grid(None).detector.class_count == 6


def flipped(content):
    at = content.index(STATE["project.weight"].numpy().tobytes()) + 101
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda _: b"", "is empty"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (lambda _: b"<!DOCTYPE html>", "not a checkpoint"),
        (lambda _: pickle.dumps({"a": [1.5]}, 4), "protocol"),
        (lambda content: content[:-200], "truncated"),
        (lambda content: content.replace(b"\n", b"\r\n"), "damaged"),
        (flipped, "damaged"),
    ],
)
def test_bad_bytes_are_refused_with_a_way_out(tmp_path, clean, damage, message):
    (tmp_path / "model.pt").write_bytes(damage(clean.read_bytes()))
    with pytest.raises(InputError, match=message):
        float_head(tmp_path / "model.pt")


def looped():
    content = {}
    content["model"] = content
    return content


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([torch.ones(1)], "holds a list"),
        ({"epoch": 3}, "no tensors"),
        (looped(), "no tensors"),
        (STATE | {"ctr_bias": torch.tensor([np.nan])}, "ctr_bias holds NaN"),
        (STATE | {"ctr_bias": torch.tensor([1e300], dtype=torch.float64)}, "ctr_bias holds NaN"),
        (STATE | {"ctr_bias": torch.ones(1, device="meta")}, "ctr_bias does not hold"),
        (STATE | {"x_orig": torch.ones(1)}, "no x_mask"),
        (STATE | {"neck.weight": torch.ones(48)}, "neck.weight"),
        (STATE | {"x": torch.ones(1).expand(10**6, 10**6)}, "more than"),
        (STATE | {"x": torch.sparse_coo_tensor(size=(10**6, 10**6), check_invariants=True)}, "more than"),
        (STATE | {"hcompile": {"format_version": 2}}, "format 1"),
        (STATE | {"hcompile": {"activation": "relu"}}, "records the activation relu"),
        (STATE | {"hcompile": {"strid": 8}}, "strid"),
        (STATE | {"scale_params": torch.ones(2)}, "3 norms, 2 box scales"),
    ],
)
def test_content_that_is_no_head_is_refused_by_cause(tmp_path, content, message):
    torch.save(content, tmp_path / "model.pt")
    with refused_cheaply(message):
        float_head(tmp_path / "model.pt")


def test_an_array_of_objects_is_refused(tmp_path):
    np.savez(tmp_path / "model.npz", state=STATE)
    with pytest.raises(InputError, match="would run their code"):
        float_head(tmp_path / "model.npz")


@pytest.mark.parametrize("name", ["model.pt", "model.npz"])
def test_a_zip_bomb_is_refused_before_it_is_unpacked(tmp_path, name):
    with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model/data.pkl", bytes(1000))
        archive.filelist[0].file_size = 1 << 40
    with refused_cheaply("would unpack to 1,048,576 MiB"):
        float_head(tmp_path / name)


def test_recorded_settings_stand_unless_others_are_given(tmp_path):
    record = {"activation": "relu", "grid": [8, 8], "stride": 14, "nms_iou": 0.6, "class_names": list("abcdef")}
    torch.save({"state_dict": STATE, "hcompile": record}, tmp_path / "model.pt")
    head = read_head(tmp_path / "model.pt", {"stride": 8})
    settings = head.on_grid(None).settings
    assert (settings.activation, settings.grid, settings.stride, settings.nms_iou) == ("relu", (8, 8), 8, 0.6)
    assert head.class_names == list("abcdef")
