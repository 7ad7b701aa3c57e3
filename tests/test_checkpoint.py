import argparse
import collections
import datetime
import enum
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
from reference import GRID, KINDS, errors, features_like_a_backbone, forward, make_state

import hcompile
from hcompile import InputError
from hcompile.compiler.frontend.checkpoint import read_checkpoint
from hcompile.compiler.frontend.head import read_head
from hcompile.heads.loading import load_head
from hcompile.heads.models import LAYOUTS, make_head
from hcompile.settings import Settings

GELU = {"activation": "gelu"}
# Exact in float16 and in bfloat16, so that every form holds the same numbers.
STATE = {name: ((tensor * 32).round() / 32).bfloat16().float() for name, tensor in make_state("dim20").items()}
FEATURES = features_like_a_backbone(2)


def float_head(path, grid=GRID, **settings):
    return read_head(path, GELU | settings).on_grid(grid)[0]


@pytest.mark.slow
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


def prefixed(prefix, state=STATE):
    return {prefix + name: tensor for name, tensor in state.items()}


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


class HistoryBuffer:
    """As mmengine's, whose state holds arrays and its own methods."""

    def mean(self): ...

    def __getstate__(self):
        return {"log": np.ones(3), "methods": {"mean": HistoryBuffer.mean}}


class Config(dict): ...


class Mode(enum.Enum):
    FAST = 1


TRAINERS_OBJECTS = {
    "message_hub": {"loss": HistoryBuffer()},
    "hyper_parameters": Config(model=Config(width=3), mode=Mode.FAST),
    "recent": [collections.deque([1.0, 2.0]), collections.defaultdict(list, a=[1]), range(3), frozenset("a")],
}


def vit(prefix):
    names = ("embeddings.cls_token", "encoder.layer.0.attention.query.weight", "layernorm.weight")
    return {f"{prefix}.{name}": torch.ones(48, 48) for name in names}


CONTENTS = {
    "a trainer's objects": {"state_dict": STATE, **TRAINERS_OBJECTS},
    "a dict's subclass": Config(model=Config(STATE)),
    "another key": {"detector": STATE, "optimizer": after_training("model")["optimizer"]},
    "dinov2": prefixed("head.") | {"dinov2.norm.weight": torch.ones(48)},
    "any backbone": {"state_dict": prefixed("net.head.") | vit("net.trunk")},
    "a backbone beside it": STATE | vit("encoder.model"),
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
    if name == "legacy.pth" and torch.__version__ >= "2.16":
        pytest.skip("this torch reads only its zip format safely")
    SAVERS[name](tmp_path / name)
    found, wanted = float_head(tmp_path / name), float_head(clean)
    assert (found.labels, found.outputs) == (wanted.labels, wanted.outputs)
    np.testing.assert_equal([vars(op) for op in found.ops], [vars(op) for op in wanted.ops])
    assert read_head(tmp_path / name, GELU).origin.parameters == sum(tensor.numel() for tensor in STATE.values())


@pytest.mark.slow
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
        with pytest.raises(InputError, match=r"pickled .*(Linear|mkdir|open|objects).*state_dict\(\)"):
            float_head(path)
    assert not witness.exists()


def test_an_object_beside_the_weights_is_skipped_without_running(tmp_path):
    witness = tmp_path / "witness"
    calls = [Calls(open, str(witness), "w"), Calls(eval, f"open({str(witness)!r}, 'w')"), Calls(Path.touch, witness)]
    torch.save({"model": STATE, "x": calls}, tmp_path / "model.pt")
    assert read_head(tmp_path / "model.pt", GELU).on_grid(None).detector.class_count == 6
    assert not witness.exists()


RAW = {name: tensor + 1 for name, tensor in STATE.items()}


def averaged_by_torch(state, updates):
    head = make_head(LAYOUTS["dim20"], 48, 6, Settings())
    head.load_state_dict(state)
    average = torch.optim.swa_utils.AveragedModel(head)
    for _ in range(updates):
        average.update_parameters(head)
    return average.state_dict()


COUNT = torch.tensor(9)
AVERAGED = {
    "beside the raw ones": {"model": RAW, "ema": {"module": STATE, "updates": 9}},
    "alone": {"ema": {"module": STATE, "updates": 9}},
    "AveragedModel": {"model": RAW, "swa_model": averaged_by_torch(STATE, 1)},
    "by prefix": {"train_model": prefixed("model.", RAW) | prefixed("ema_model.model.", STATE)},
    "timm": {"state_dict": RAW, "state_dict_ema": STATE},
    "torchvision": {"model": RAW, "model_ema": averaged_by_torch(STATE, 1)},
    "mmengine, which swaps them": {"state_dict": STATE, "ema_state_dict": prefixed("module.", RAW) | {"steps": COUNT}},
    "ema_state_dict, not swapped": {"state_dict": RAW, "ema_state_dict": STATE},
    "Lightning": {"state_dict": STATE, "current_model_state": RAW, "averaging_state": {"n_averaged": COUNT}},
    "ema-pytorch": {"ema": prefixed("online_model.", RAW) | prefixed("ema_model.", STATE) | {"step": COUNT}},
    "a list": {"model": RAW, "ema": {"shadow_params": list(STATE.values())}},
    "a list that starts with a backbone's": {"model": RAW, "ema": {"shadow_params": [torch.ones(3), *STATE.values()]}},
    "AveragedModel alone": averaged_by_torch(STATE, 1),
    "AveragedModel under any key": {"model": RAW, "smoothed": averaged_by_torch(STATE, 1)},
    "avg": {"model": RAW, "model_avg": STATE},
    "without buffers": {
        "model": RAW | {"scale_params": STATE["scale_params"]},
        "ema": {name: tensor for name, tensor in STATE.items() if name != "scale_params"},
    },
}


@pytest.mark.parametrize("name", AVERAGED)
def test_averaged_weights_are_taken_and_it_says_so(tmp_path, clean, name):
    torch.save(AVERAGED[name], tmp_path / "model.pt")
    np.testing.assert_equal(float_head(tmp_path / "model.pt")(FEATURES), float_head(clean)(FEATURES))
    assert "took the averaged weights" in read_head(tmp_path / "model.pt", GELU).provenance.notes[0]


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ({"model": STATE, "swa_model": averaged_by_torch(RAW, 0)}, "under model, not those under swa_model"),
        ({"model": STATE, "ema": torch.nn.Linear(2, 2)}, "the averaged ones under ema cannot be read"),
        ({"model": STATE, "ema": None}, ""),
        ({"model": STATE, "exp_avg": RAW, "avg_loss": np.float64(1)}, "under model, not those under exp_avg"),
    ],
    ids=["not begun", "pickled", "switched off", "other averages"],
)
def test_where_there_is_no_average_to_prefer(tmp_path, clean, content, note):
    torch.save(content, tmp_path / "model.pt")
    np.testing.assert_equal(float_head(tmp_path / "model.pt")(FEATURES), float_head(clean)(FEATURES))
    assert note in "".join(read_head(tmp_path / "model.pt", GELU).provenance.notes)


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
        ({"model": STATE, "seed": 2**3000}, "cannot skip; save the weights alone"),
        ({"teacher": STATE, "student": RAW}, "both teacher and student"),
        ({"neck": {"weight": torch.ones(48, 48)}, "head": STATE}, "a neck, neck, is unsupported"),
        ({"model": torch.nn.Linear(2, 2), "loss": torch.ones(())}, "pickled torch.nn.modules.linear.Linear"),
        (STATE | {"scale_params": np.ones(3)}, "scale_params is a pickled numpy"),
        (STATE | {"ctr_bias": torch.tensor([np.nan])}, "ctr_bias holds NaN"),
        (STATE | {"ctr_bias": torch.tensor([1e300], dtype=torch.float64)}, "ctr_bias holds NaN"),
        (STATE | {"ctr_bias": torch.ones(1, device="meta")}, "ctr_bias does not hold"),
        (STATE | {"x_orig": torch.ones(1)}, "no x_mask"),
        (STATE | {"neck.weight": torch.ones(48)}, "neck.weight"),
        (STATE | {"x": torch.ones(1).expand(10**6, 10**6)}, "more than"),
        (STATE | {"x": torch.sparse_coo_tensor(size=(10**6, 10**6), check_invariants=True)}, "more than"),
        (STATE | {"hcompile": {"format_version": 3}}, "format 1 or 2"),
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
    assert (head.provenance.given, head.provenance.recorded) == (["stride"], ["activation", "grid", "nms_iou"])


def read(tmp_path, state, sample=None, **settings):
    """The float head and the notes on it."""
    torch.save(state, tmp_path / "model.pt")
    head = read_head(tmp_path / "model.pt", settings)
    return head.on_grid(GRID, None, sample), "\n".join(head.provenance.notes)


@pytest.mark.parametrize("name", ["proj", "proj.0", "fc1"])
def test_an_activation_follows_a_shared_layer_or_the_head_is_refused(tmp_path, name):
    shared, state = torch.nn.Conv2d(48, 64, 1).requires_grad_(False), make_state("prototype", 64)
    both = state | prefixed(f"{name}.", shared.state_dict())
    with pytest.raises(InputError, match=f"may follow its layer {name}.*--activation relu"):
        read(tmp_path, both)
    (graph, _, settings), notes = read(tmp_path, both, activation="relu")
    wanted = forward(state, shared(torch.tensor(FEATURES)).relu())
    trainable = load_head(read_checkpoint(tmp_path / "model.pt"), settings).requires_grad_(False)
    assert max(errors(graph(FEATURES), wanted)) < 1e-5 and f"relu follows the layer {name}" in notes
    assert max(errors([each.numpy() for each in trainable(torch.tensor(FEATURES))], wanted)) < 1e-5
    with_hidden = {name: tensor for name, tensor in make_state("box32", 64).items() if "norms" not in name}
    with pytest.raises(InputError, match=rf"may follow its layer {name}; save the head with torch\.export"):
        read(tmp_path, with_hidden | prefixed(f"{name}.", shared.state_dict()), activation="relu")


@pytest.mark.parametrize("bias", [True, False])
def test_a_shared_layer_is_linear_only_if_that_is_said(tmp_path, bias):
    shared, state = torch.nn.Conv2d(48, 64, 1, bias=bias).requires_grad_(False), make_state("prototype", 64)
    both = state | prefixed("proj.", shared.state_dict())
    with pytest.raises(InputError, match="--activation none"):
        read(tmp_path, both)
    (graph, _, settings), _ = read(tmp_path, both, activation="none")
    wanted = forward(state, shared(torch.tensor(FEATURES)))
    trainable = load_head(read_checkpoint(tmp_path / "model.pt"), settings).requires_grad_(False)
    assert max(errors(graph(FEATURES), wanted)) < 1e-5
    assert max(errors([each.numpy() for each in trainable(torch.tensor(FEATURES))], wanted)) < 1e-5


def test_a_head_that_was_trained_here_gives_logarithms_though_it_records_no_box_form(tmp_path):
    state = make_state("prototype")
    state["reg_weight"] *= 100  # as for small features
    content = {"state_dict": state, "hcompile": {"training": {"command": "fit"}}}
    (_, _, settings), notes = read(tmp_path, content)
    assert (settings.box_form, settings.bands, notes) == ("logs", 1, "")


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"outputs": "1,0,2"}, "--outputs is for"), ({"channels": 64}, "is 48, not 64"), ({"bands": 2}, "2 as --bands")],
)
def test_a_setting_that_cannot_hold_is_refused(tmp_path, settings, words):
    with pytest.raises(InputError, match=words):
        read(tmp_path, STATE, **GELU, **settings)


def test_a_setting_that_no_layer_takes_is_said_to_be_unused(tmp_path):
    (_, _, settings), notes = read(tmp_path, make_state("prototype"), activation="gelu", norm_eps=1e-3)
    assert "--activation gelu is unused" in notes and "--norm-eps is unused" in notes and not settings.activation
    assert read(tmp_path, STATE, **GELU, norm_eps=1e-3, channels=48, bands=3)[1] == ""


def test_bands_that_nothing_counts_are_one_until_they_are_given(tmp_path):
    state = make_state("prototype")
    (_, _, settings), notes = read(tmp_path, state)
    assert settings.bands == 1 and "one band" in notes and "--bands" in notes
    graph = read(tmp_path, state, bands=3)[0].graph
    assert max(errors(graph(FEATURES), forward(state | {"scale_params": torch.ones(3)}, FEATURES))) < 1e-5


def test_boxes_too_large_for_logarithms_are_distances(tmp_path):
    state = make_state("prototype")
    assert read(tmp_path, state)[0].settings.box_form == "logs"
    head, notes = read(tmp_path, state | {"reg_bias": torch.full((4,), 60)})
    assert head.settings.box_form == "distances" and "about 60" in notes
    # Here the features' mean makes the 60, so only real features show it.
    state |= {"reg_weight": torch.full((4, 48), 60 / 48) + 50 * state["reg_weight"]}
    with pytest.raises(InputError, match="--box-form distances or --box-form logs"):
        read(tmp_path, state)
    assert read(tmp_path, state, 1 + FEATURES[0] / 20)[0].settings.box_form == "distances"
    for form in ("logs", "distances"):
        assert read(tmp_path, state, box_form=form)[0].settings.box_form == form
