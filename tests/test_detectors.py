"""A network keeps its own inputs and outputs through every command."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from detectors import CLASSES, SIZE, prepared, run_onnx, write_detector, write_labels, write_sets
from faults import edited_json, refusal
from PIL import Image
from reference import mismatches
from torch import nn

import hcompile
from hcompile import InputError, RangeError
from hcompile.compiler.ir import interpreter
from hcompile.verify import schedule

DECODER = """
import pathlib
import numpy as np

pathlib.Path("was run").touch()

def decode(maps):
    rows, columns = np.indices(maps.shape[1:]).reshape(2, -1) * 8
    return np.stack([columns, rows, columns + 8, rows + 8], axis=1), maps[5:].reshape(3, -1).T
"""
ALONE = """
import runpy, sys
for name in ("hcompile", "torch", "onnx", "msgspec", "scipy", "safetensors"):
    sys.modules[name] = None
sys.argv = sys.argv[1:]
sys.path.insert(0, sys.argv[0].rpartition("/")[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """`plain` has no decoder, and `detector` has one."""
    folder = tmp_path_factory.mktemp("networks")
    write_detector(folder / "model.onnx")
    write_sets(folder)
    for name in ("calib", "val"):
        np.save(folder / f"{name}.npy", prepared(folder / name))
    hcompile.compile_head(folder / "model.onnx", "onnx-int8", folder / "plain", calib=folder / "calib.npy")
    hcompile.compile_head(
        folder / "model.onnx", "onnx-int8", folder / "detector", calib=folder / "calib", decoder="fastestdet"
    )
    write_labels(folder / "val.json", hcompile.run_head(folder / "detector", images=folder / "val"))
    return folder


@pytest.fixture(autouse=True)
def project(made, tmp_path, monkeypatch):
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def relative_error(found, wanted):
    return np.sqrt(np.mean((found - wanted) ** 2)) / wanted.std()


@pytest.mark.parametrize("target", ["onnx-int8", *(pytest.param(x, marks=pytest.mark.slow) for x in ("c", "lava"))])
def test_a_loaded_network_takes_its_own_input_and_gives_its_own_output(target):
    x = np.load("val.npy")[:3]
    with hcompile.load(hcompile.compile_head("plain", target).folder) as model:
        (found,), (wanted,) = model(x), run_onnx("model.onnx", x)
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype) and relative_error(found, wanted) < 0.03
        assert mismatches([found], interpreter.run(model.program.graph, x)) == 0
        assert [y.shape for y in model(x[:0])] == [(0, 8, 4, 4)]
        for form in (x.astype(float), torch.tensor(x), [x], {"image:0": x}):
            np.testing.assert_array_equal(model(form)[0], found)


def test_an_inexact_target_reports_its_own_error_and_is_refused_if_it_is_broken(monkeypatch):
    manifest = hcompile.compile_head("model.onnx", "onnx-qdq", "qdq", calib="calib.npy").program.manifest
    x = np.load("calib.npy")[:1]
    error = np.sqrt(np.mean((run_onnx("qdq/model.onnx", x)[0] - run_onnx("model.onnx", x)[0]) ** 2))
    assert manifest.errors == {"maps": pytest.approx(error, rel=0.1)}
    monkeypatch.setattr("hcompile.pipeline.rms_errors", lambda *_: [5.0])
    with pytest.raises(InputError, match="in onnx-qdq its maps would be off by 5"):
        hcompile.compile_head("model.onnx", "onnx-qdq", calib="calib.npy")


def test_images_calibrate_as_the_array_made_from_them_does():
    assert Path("plain/graph.safetensors").read_bytes() == Path("detector/graph.safetensors").read_bytes()


def test_inputs_that_would_give_a_wrong_result_are_refused():
    x = np.load("val.npy")[:2]
    with hcompile.load("plain") as model:
        for given, error, message in [
            ([x[0]], InputError, r"image:0 has the shape \[N, 3, 32, 32\], not \[3, 32, 32\]; add an axis"),
            ([x.transpose(0, 2, 3, 1)], InputError, "put the channels before the rows"),
            ([x > 0], InputError, "is float32, not bool"),
            ([x, x], InputError, "an array for each input of the model: image:0"),
            ([x * 255], RangeError, "image:0 of image 0 span .* far outside"),
            ([x / 255], RangeError, "far smaller than"),
            ([x * np.nan], InputError, "hold NaN"),
        ]:
            with pytest.raises(error, match=message):
                model(*given)
        with pytest.raises(InputError, match="compiled without a decoder"):
            model.detect(x, [SIZE] * 2)


def test_a_dark_picture_is_not_taken_for_an_input_that_was_scaled_twice():
    Image.new("RGB", SIZE, (3, 2, 5)).save("night.png")
    assert hcompile.run_head("detector", images="night.png")
    with pytest.raises(RangeError, match="far smaller than"):
        hcompile.load("detector")(np.load("val.npy") / 255)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "needs --calib"),
        ("--calib calib", "say how they are prepared"),
        ("--calib calib.npy --activation gelu", "--activation would not be used"),
        ("--calib calib.npy --grid 32", "--grid would not be used"),
        ("--calib calib.npy --nms-iou 0.3", "--nms-iou would not be used: it needs a --decoder"),
        ("--calib calib.npy --classes val.json", "--classes would not be used"),
        ("--calib calib.npy --backbone name", "--backbone would not be used"),
        ("--calib calib --with-backbone", "takes images already"),
        ("--calib calib --decoder fastestdet --anchors 1x1", "has no anchors"),
        ("--calib calib --decoder fastestdet --stride 8", "--stride would not be used"),
        ("--calib calib --decoder fastestdet --box-form logs", "knows its own boxes"),
        ("--calib calib --resize stretch --fill 3", "the image is stretched"),
        ("--calib calib --resize stretch --image-size 64", "--image-size is 64x64, but the model's input has 32x32"),
        ("--calib calib --mean 0.5,0.5", "--mean needs one number, or one for each"),
        ("--calib calib --decoder FastestDet", "did you mean fastestdet?"),
        ("--calib calib --decoder yolov8", "does not fit the decoder yolov8"),
        ("--calib calib --decoder corners", "has no usual preprocessing"),
        ("--calib calib --decoder gone.py:decode --resize stretch", "a Python file that exists"),
        ("--calib calib.npy --decoder fastestdet --pixel-scale 1", "give the --pixel-scale"),
    ],
)
def test_what_does_not_apply_is_refused(command, options, message):
    assert message in refusal(command("model.onnx", "--target", "onnx-int8", *options.split()))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run plain --features val.npy", "compile it with --decoder"),
        ("verify plain --images val", "compiled without preprocessing"),
        ("verify plain --features calib.npy", "is in the calibration data too"),
        ("verify detector --images calib", "is in the calibration data too"),
        ("compile plain --target c --decoder fastestdet", "already compiled"),
        ("compile plain --target c --stride 16", "--stride would not be used"),
        ("compile detector --target c --channel-order rgb", "already compiled"),
        ("prune model.onnx --annotations val.json --features val.npy", "takes only the checkpoint of a head"),
        ("budget model.onnx --max-bytes 999 --calib calib.npy --features val.npy", "is for a head alone"),
    ],
)
def test_other_commands_refuse_by_cause(command, line, message):
    assert message in refusal(command(*line.split()))


def test_a_head_refuses_a_networks_settings_and_a_checkpoint_cannot_choose_a_decoder(tiny):
    with pytest.raises(InputError, match="--decoder would not be used"):
        hcompile.compile_head(tiny / "model.pt", "c", decoder="fcos")
    Path("own.py").write_text(DECODER)
    torch.save({"state_dict": torch.load(tiny / "model.pt"), "hcompile": {"decoder": "own.py:decode"}}, "head.pt")
    with pytest.raises(InputError, match="records the setting decoder"):
        hcompile.compile_head("head.pt", "c", activation="gelu")
    assert not Path("was run").exists()


def test_an_open_size_comes_from_the_data_or_the_option(command):
    write_detector("open.onnx", shape=(1, 3, "rows", "columns"))
    line = ["open.onnx", "--target", "onnx-int8", "-o", "out", "--calib", "calib", "--decoder", "fastestdet"]
    assert "--image-size" in refusal(command(*line))
    assert command(*line, "--image-size", "32x48")[0] == 0
    manifest = json.loads(Path("out/manifest.json").read_text())
    assert manifest["preprocessing"]["size"] == [48, 32] and manifest["decoding"]["levels"][0]["grid"] == [4, 6]


def test_inspect_names_the_settings_that_apply_and_no_others(command):
    status, output, _ = command("inspect", "detector")
    assert status == 0 and "from the decoder: resize stretch, channel-order bgr" in output
    assert "norm-eps" not in output and "backbone" not in output


@pytest.mark.slow
def test_cost_counts_spikes_on_images(command):
    status, output, _ = command("cost", "detector", "--features", "val", "--limit", 1)
    assert status == 0 and "spikes" in output


def test_without_a_decoder_verify_gates_on_exactness_and_error(command):
    report = hcompile.verify_head("plain", "parity", features="val.npy")
    x, (found,) = np.load("val.npy"), report.heads["onnx"].agreement.outputs
    exact, ours = run_onnx("model.onnx", x)[0], run_onnx("plain/model.onnx", x)[0]
    assert found.name == "maps" and found.error == pytest.approx(np.sqrt(np.mean((ours - exact) ** 2)), rel=1e-3)
    assert (report.verdict, report.mismatches) == ("unproven", {"onnx": 0})
    assert (
        report.heads["float"].runtime.startswith("onnxruntime")
        and "relative error" in Path("parity/report.html").read_text()
    )
    narrow = "--weight-bits 2 --rounding nearest"
    status, output, _ = command(*f"verify model.onnx --calib calib.npy --features val.npy {narrow}".split())
    assert status == 1 and "maps's relative error is" in output and "raise --weight-bits" in output


@pytest.mark.parametrize("folder", ["plain", "detector"])
@pytest.mark.parametrize("channels", [[0], [2], [5, 6, 7]], ids=["objectness", "a box's side", "classes"])
def test_a_network_with_silent_channels_fails(folder, channels, monkeypatch):
    def silenced(graph, *inputs, run=interpreter.run):
        (maps,) = run(graph, *inputs)
        maps[:, channels] = 0
        return (maps,)

    monkeypatch.setattr(interpreter, "run", silenced)
    report = hcompile.verify_head(folder, features="val.npy", heads="integer")
    assert report.verdict == "fail" and "worst channel's error" in report.problems()[0]


def test_with_a_decoder_verify_scores_images_and_arrays_alike():
    reports = [
        hcompile.verify_head("detector", "parity", annotations="val.json", **data)
        for data in ({"images": "val"}, {"features": "val.npy"})
    ]
    assert reports[0].heads == reports[1].heads and not reports[0].problems()
    assert reports[0].heads["onnx"].mAP > 0.5 and reports[0].max_drop == 0.05
    again = hcompile.verify_head("detector", annotations="val.json", images="val", baseline="parity/report.json")
    assert "maps's relative error" in again.sets[0].checks[-1].detail


def test_another_float_model_fails_the_folder():
    write_detector("model.onnx", seed=1)
    assert (
        "is not the checkpoint"
        in hcompile.verify_head("plain", features="val.npy", checkpoint="model.onnx").problems()[0]
    )


def test_a_slow_interpreter_runs_on_a_sample_unless_it_is_asked_for(monkeypatch):
    for name in ("SMALL_WORK", "SAMPLE_WORK", "FULL_WORK"):
        monkeypatch.setattr(schedule, name, 1)
    report = hcompile.verify_head("plain", features="val.npy")
    assert list(report.heads) == ["float", "onnx"] and report.mismatches == {"onnx": 0}
    (exactness,) = (check.detail for check in report.sets[0].checks if "equals" in check.name)
    assert "in 2 images (a sample; give --heads integer,onnx for all 12)" in exactness
    asked = hcompile.verify_head("plain", features="val.npy", heads="integer,onnx")
    assert list(asked.heads) == ["float", "integer", "onnx"] and "in 12 images" in asked.sets[0].checks[1].detail


@pytest.mark.slow
def test_a_slow_simulator_runs_on_a_sample_and_has_no_column(monkeypatch):
    monkeypatch.setattr(schedule, "SMALL_WORK", 1)
    report = hcompile.verify_head(hcompile.compile_head("plain", "lava").folder, features="val.npy")
    assert list(report.heads) == ["float", "integer"] and report.mismatches == {"spiking": 0}
    assert any("spiking head is slow" in note and "2 images" in note for note in report.sets[0].notes)


def test_a_decoder_of_ones_own_runs_only_when_it_is_named(command):
    Path("own.py").write_text(DECODER)
    hcompile.compile_head("model.onnx", "onnx-int8", "own", calib="calib", decoder="own.py:decode", resize="stretch")
    Path("was run").unlink()
    hcompile.load("own")(np.load("val.npy"))
    assert command("inspect", "own")[0] == command("own", "--target", "onnx-int8", "-o", "again")[0] == 0
    advice = [refusal(command(name, "again", "--images", "val")) for name in ("run", "verify")]
    assert all("runs no such code unasked" in each for each in advice) and not Path("was run").exists()
    assert command("run", "again", "--images", "val", *advice[0].split()[-2:])[0] == 0
    results = json.loads(Path("detections/results.json").read_text())
    assert len(results) == 12 * 16 * CLASSES and {tuple(each["bbox"][2:]) for each in results} == {(15, 10)}


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda maps: 1 / 0, "the decoder failed: division by zero"), (lambda maps: (maps, maps), r"boxes \[L, 4\]")],
)
def test_a_faulty_function_is_refused_while_compiling(function, message):
    with pytest.raises(InputError, match=message):
        hcompile.compile_head("model.onnx", "c", calib="calib", decoder=function, resize="stretch")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "decoder"),
    [*((x, "fastestdet") for x in ("onnx-int8", "onnx-qdq", "c", "lava")), ("c", "own.py:decode")],
)
def test_detect_py_needs_no_hcompile_and_gives_the_boxes_of_run(target, decoder):
    Path("own.py").write_text(DECODER)
    Path("val/999.png").write_text("damaged")
    hcompile.compile_head("model.onnx", target, "out dir", calib="calib", decoder=decoder, letterbox="center", fill=114)
    images = sorted(Path("val").iterdir())
    script = ALONE.replace(', "scipy"', "") if target == "lava" else ALONE
    done = subprocess.run([sys.executable, "-c", script, "out dir/detect.py", *images], capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.startswith("detect.py: cannot read the image val/999.png"), done.stderr
    with pytest.raises(hcompile.SkippedImagesError) as skipped:
        hcompile.run_head("out dir", images="val", decoder=decoder)
    assert json.loads(done.stdout) == skipped.value.result != []


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest["decoding"]["levels"][0].update(grid=[2**20, 2**20]),
        lambda manifest: manifest["decoding"]["fields"]["boxes"][0].update(output=1),
        lambda manifest: manifest["decoding"]["fields"].pop("classes"),
        lambda manifest: manifest["preprocessing"].update(size=[32, 64]),
        lambda manifest: manifest["preprocessing"].update(mean=[0, 0]),
        lambda manifest: manifest.update(outputs=[]),
    ],
)
def test_a_description_that_does_not_fit_the_graph_is_refused(change):
    with edited_json(Path("detector/manifest.json")) as manifest:
        change(manifest)
    with pytest.raises(InputError, match="does not describe the graph"):
        hcompile.load("detector")


class Fusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(4, 5, 3, 2, 1), nn.Conv2d(4, 5, 1)

    def forward(self, fine, coarse):
        both = self.fine(fine) + self.coarse(coarse)
        return {"sum": both, "pooled": both.relu().mean((2, 3))}


@pytest.mark.slow
@pytest.mark.parametrize("as_file", [False, True], ids=["module", "pt2"])
def test_several_inputs_go_by_name_or_by_order(as_file):
    torch.manual_seed(0)
    model, fine, coarse = Fusion().eval(), torch.randn(40, 4, 8, 8), torch.randn(40, 4, 4, 4)
    np.savez("two.npz", coarse=coarse[4:], fine=fine[4:])
    if as_file:
        torch.export.save(torch.export.export(model, (fine[:1], coarse[:1])), "two.pt2")
    source = "two.pt2" if as_file else model
    hcompile.compile_head(source, "onnx-int8", "two", calib="two.npz")
    with hcompile.load("two") as compiled:
        found = compiled(fine[:4], coarse[:4])
        assert mismatches(found, compiled({"coarse": coarse[:4], "fine": fine[:4]})) == 0
        for ours, theirs in zip(found, model(fine[:4], coarse[:4]).values(), strict=True):
            assert ours.shape == theirs.shape and relative_error(ours, theirs.detach().numpy()) < 0.05
        with pytest.raises(InputError, match="different numbers of images"):
            compiled(fine[:4], coarse[:3])
    report = hcompile.verify_head("two", features=(fine[:4], coarse[:4]), checkpoint=source)
    assert not report.problems() and [each.name for each in report.heads["onnx"].agreement.outputs] == ["sum", "pooled"]
    with pytest.raises(InputError, match="takes the inputs fine, coarse"):
        hcompile.verify_head("two", features="val.npy", checkpoint=source)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(6, 5, 5), (9, 6)], ids=["maps", "tokens"])
def test_a_module_that_is_no_head_compiles_as_a_network_and_says_why(shape):
    torch.manual_seed(0)
    model, x = nn.Conv2d(6, 2, 3) if len(shape) == 3 else nn.Linear(6, 2), torch.randn(30, *shape)
    artifact = hcompile.compile_head(model, "onnx-int8", calib=x.numpy())
    assert run_onnx(artifact.folder / "model.onnx", x.numpy())[0].shape == model(x).shape
    assert "it is compiled as a network, since as a head" in artifact.program.manifest.provenance.notes[0]
    assert relative_error(hcompile.load(artifact.folder)(x)[0], model(x).detach().numpy()) < 0.05
    if len(shape) == 3:
        uncalibrated = hcompile.load(hcompile.compile_head(model, "onnx-int8", "any", grid=5).folder)
        assert relative_error(uncalibrated(50 * x)[0], model(50 * x).detach().numpy()) < 0.05


@pytest.mark.slow
def test_fastestdet_has_its_float_map_and_is_not_failed(shared):
    coco = shared / "data/coco"
    hcompile.compile_head(
        shared / "models/FastestDet.onnx", "onnx-int8", "real", calib=coco / "calib", decoder="fastestdet"
    )
    report = hcompile.assert_parity("real", annotations=coco / "instances_val.json", images=coco / "val", heads="onnx")
    assert [round(100 * report.heads["float"].coco[name], 2) for name in ("AP", "AP50")] == [13.11, 25.45]
