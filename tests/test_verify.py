"""`hcompile verify` as a user meets it."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from parity_cases import (
    SIZE,
    as_results,
    check_named,
    coco_evaluation,
    edited_copy,
    failures,
    flags,
    float_detections,
    write_set,
)
from PIL import Image
from reference import CHANNELS, CLASSES, GRID, errors, features_like_a_backbone, forward, make_state

import hcompile
from hcompile.files import sha256
from hcompile.outputs import files_in
from hcompile.targets.onnx_int8 import backend as onnx_int8
from hcompile.verify.schedule import BATCH


@pytest.fixture(scope="module")
def data(tiny, tmp_path_factory):
    return write_set(tiny, tmp_path_factory.mktemp("set"), 40)


@pytest.mark.slow
def test_every_head_of_a_checkpoint_runs_and_is_reported(command, tiny, data, tmp_path):
    options = flags(data | {"calib": tiny / "calib.npy", "activation": "gelu", "limit": 6})
    status, printed, _ = command("verify", tiny / "model.pt", *options)
    report = json.loads((tmp_path / "parity/report.json").read_text())
    assert (status, report["verdict"], report["images"], report["format_version"]) == (0, "unproven", 6, 2)
    assert list(report["heads"]) == ["float", "integer", "onnx", "spiking"]
    assert report["mismatches"] == {"onnx": 0, "spiking": 0}
    assert report["heads"]["spiking"]["mAP"] == report["heads"]["integer"]["mAP"] > 0.1
    for words in (
        "Scored 6 of 40",
        "stock process models",
        "would settle it",
        "cap of 100 detections",
        "verdict: unproven",
    ):
        assert words in printed
    assert [each.name for each in tmp_path.iterdir()] == ["parity"]
    assert files_in(tmp_path / "parity") == ["junit.xml", "report.html", "report.json", "summary.md"]


def test_figures_equal_those_of_separate_tools(tiny, data):
    report = hcompile.verify_head(tiny / "onnx", **data)
    truth, features = json.loads(data["annotations"].read_text()), np.load(data["features"])
    with hcompile.load(tiny / "onnx") as head:
        outputs, detections = head(features), head.detect(features, [SIZE] * len(features))
    for name, found, tolerance in (("onnx", detections, 1e-9), ("float", float_detections(tiny, features), 1e-4)):
        wanted = coco_evaluation(truth, as_results(truth, found)).stats
        np.testing.assert_allclose([*report.heads[name].coco.values()], wanted, rtol=0, atol=tolerance)
    exact, found = forward(torch.load(tiny / "model.pt"), features), report.heads["onnx"].agreement
    measured = [found.class_logit_error, found.box_log_error, found.centerness_error]
    np.testing.assert_allclose(measured, errors(outputs, exact), rtol=1e-3)
    ours, theirs = (1 / (1 + np.exp(-each[0])) / (1 + np.exp(-each[2][..., None])) >= 0.3 for each in (outputs, exact))
    assert found.decisions == pytest.approx((ours == theirs).mean())
    assert found.positive_count == (ours | theirs).sum() > 0
    assert found.positive_decisions == (ours & theirs).sum() / found.positive_count


@pytest.mark.slow
def test_labelled_categories_that_the_head_lacks_are_left_out_and_counted(tiny, data, tmp_path):
    names = tuple(f"kind {k}" for k in range(6))  # a list would give a value for each set
    options = {"activation": "gelu", "classes": names, "heads": "onnx-int8", "features": data["features"]}
    truth = json.loads(data["annotations"].read_text())
    truth["categories"].append({"id": 99, "name": "other"})
    truth["annotations"].append({"image_id": 0, "category_id": 99, "bbox": [1, 1, 9, 9]})
    (tmp_path / "more.json").write_text(json.dumps(truth))
    more, usual = (
        hcompile.verify_head(tiny / "model.pt", annotations=labels, **options)
        for labels in (tmp_path / "more.json", data["annotations"])
    )
    assert more.heads["onnx"].mAP == usual.heads["onnx"].mAP
    assert ["labelled categories" in " ".join(each.sets[0].notes) for each in (more, usual)] == [True, False]


@pytest.mark.slow
def test_enough_evidence_passes_and_too_little_fails_only_if_strict(command, tiny, data):
    assert command("verify", tiny / "onnx", *flags(data), "--strict")[0] == 1
    status, printed, _ = command("verify", tiny / "onnx", *flags(data), "--strict", "--max-drop", "30%")
    assert status == 0 and "verdict: pass" in printed


def test_the_float_head_alone_proves_nothing(tiny, data):
    own = hcompile.verify_head(tiny / "onnx", **data, heads="float").heads["float"].mAP
    assert hcompile.verify_head(tiny / "onnx", **data, heads="float", expect_map=own).verdict == "unproven"


def test_without_labels_it_gates_on_agreement(tiny, data):
    good = hcompile.verify_head(tiny / "onnx", features=data["features"])
    assert (good.verdict, good.heads["onnx"].mAP, good.mismatches) == ("unproven", None, {"onnx": 0})
    options = {"features": data["features"], "heads": "integer", "activation": "gelu", "weight_bits": 2}
    assert failures(hcompile.verify_head(tiny / "model.pt", **options)) == ["integer agrees with float"]


@pytest.mark.slow
def test_the_limits_widen_with_the_allowed_drop(tiny, data):
    options = {"heads": "integer", "activation": "gelu", "calib": tiny / "calib.npy", "weight_bits": 3, "fine_tune": 0}
    assert hcompile.verify_head(tiny / "model.pt", **data, **options).verdict == "fail"
    assert hcompile.verify_head(tiny / "model.pt", **data, **options, max_drop="70%").verdict == "pass"


def test_an_edited_onnx_weight_fails_and_is_located(command, tiny, data, tmp_path):
    folder = edited_copy(tiny / "onnx", tmp_path / "edited")
    before = {name: sha256(folder / name) for name in files_in(folder)}
    status, printed, _ = command("verify", folder, *flags(data))
    assert status == 1 and "model.onnx is missing, or has changed" in printed
    assert before == {name: sha256(folder / name) for name in files_in(folder)}

    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"]["model.onnx"] = before["model.onnx"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    for heads in ("float,integer,onnx", "float,onnx"):
        report = hcompile.verify_head(folder, **data, heads=heads)
        assert failures(report) == ["onnx equals integer"] and report.mismatches["onnx"] > 0
        for words in ("first in image 0.png", "at layer band0/cls", "row 0, column 0, channel"):
            assert words in check_named(report, "onnx equals integer").detail


@pytest.mark.slow
def test_an_edited_lava_weight_fails_and_is_located(tiny, data, tmp_path):
    folder = hcompile.compile_head(tiny / "onnx", "lava", tmp_path / "lava").folder
    arrays = dict(np.load(folder / "network.npz"))
    # Matrices are stored as rows, columns and weights; the largest is among those of the classes.
    entries = max((each for each in arrays.values() if each.ndim == 2 and len(each) == 3), key=np.size)
    entries[2, :64] = 0
    np.savez(folder / "network.npz", **arrays)
    with pytest.raises(hcompile.InputError, match="verified as it is"):
        hcompile.verify_head(folder, **data, spikes="binary")
    report = hcompile.verify_head(folder, **data, limit=2)
    assert failures(report)[:2] == ["files are as compiled", "spiking equals integer"]
    assert "first in image 0.png, at layer " in check_named(report, "spiking equals integer").detail


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["truncated", "missing", "another head's"])
def test_a_model_that_cannot_run_fails_with_a_report(command, tiny, data, tmp_path, damage):
    model = shutil.copytree(tiny / "onnx", tmp_path / "head") / "model.onnx"
    if damage == "another head's":
        shutil.copy(
            hcompile.compile_head(tiny / "model.pt", "onnx-int8", activation="gelu", grid=4).folder / model.name, model
        )
    else:
        model.unlink() if damage == "missing" else model.write_bytes(model.read_bytes()[:999])
    status, printed, _ = command("verify", model.parent, *flags(data))
    assert status == 1 and "FAIL     onnx head:" in printed
    assert json.loads((tmp_path / "parity/report.json").read_text())["verdict"] == "fail"


def test_a_target_that_gives_nan_fails(tiny, data, tmp_path, monkeypatch):
    run = onnx_int8.Session.__call__
    monkeypatch.setattr(
        onnx_int8.Session, "__call__", lambda *given: (run(*given)[0], run(*given)[1] * np.nan, run(*given)[2])
    )
    report = hcompile.verify_head(tiny / "onnx", tmp_path / "out", **data, limit=4)
    assert {"onnx equals integer", "onnx agrees with float"} <= set(failures(report))
    assert "box_logs, location 0" in check_named(report, "onnx equals integer").detail


def test_another_checkpoint_fails_and_a_moved_one_does_not(command, tiny, data, tmp_path):
    state = torch.load(tiny / "model.pt")
    state["cls_bias"][0] += 1e-4
    torch.save(state, tmp_path / "other.pt")
    report = hcompile.verify_head(tiny / "onnx", **data, checkpoint=tmp_path / "other.pt")
    assert failures(report) == ["files are as compiled"] and "other.pt is not the checkpoint" in report.problems()[0]
    torch.save(make_state("box32", classes=3), tmp_path / "other.pt")
    status, _, error = command("verify", tiny / "onnx", *flags(data), "--checkpoint", "other.pt")
    assert status == 1 and "not the checkpoint" in error

    shutil.copy(tiny / "model.pt", "mine.pt")
    hcompile.compile_head("mine.pt", "onnx-int8", "head", activation="gelu", grid="8x12")
    shutil.move("mine.pt", "moved.pt")
    status, _, error = command("verify", "head", *flags(data))
    assert status == 2 and "--checkpoint" in error
    assert command("verify", "head", *flags(data), "--checkpoint", "moved.pt")[0] == 0


class ConvolutionalHead(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Conv2d(CHANNELS, CLASSES + 5, 1)

    def forward(self, features):
        classes, boxes, centerness = self.layer(features).split([CLASSES, 4, 1], dim=1)
        return classes - 2, boxes + 3, centerness


@pytest.mark.slow
def test_a_module_can_be_the_model_or_the_checkpoint(data, tmp_path):
    torch.manual_seed(0)
    module, data = ConvolutionalHead(), {"features": data["features"]}  # the labels are another head's
    fresh = hcompile.assert_parity(module, tmp_path / "out", **data, heads="integer,onnx")
    folder = hcompile.compile_head(module, "onnx-int8", tmp_path / "head", grid=GRID).folder
    assert hcompile.assert_parity(folder, **data, checkpoint=module).heads == fresh.heads
    assert 0 < fresh.heads["onnx"].agreement.class_logit_error < 0.02
    assert "files are as compiled" in failures(hcompile.verify_head(folder, **data, checkpoint=ConvolutionalHead()))
    with pytest.raises(hcompile.InputError, match="compiled from ConvolutionalHead"):
        hcompile.verify_head(folder, **data)


@pytest.mark.slow
@pytest.mark.parametrize("decisions", ["logit", "score"])
def test_a_head_of_gates_is_judged_on_its_positives(command, tiny, data, tmp_path, decisions):
    options = {"activation": "gelu", "calib": tiny / "calib.npy", "decisions": decisions}
    folder = hcompile.compile_head(tiny / "model.pt", "onnx-int8", tmp_path / "head", **options).folder
    assert command("verify", folder, *flags(data))[0] == 0
    found = json.loads((tmp_path / "parity/report.json").read_text())["heads"]["onnx"]
    features = np.load(data["features"])
    classes, _, centerness = (1 / (1 + np.exp(-each)) for each in forward(torch.load(tiny / "model.pt"), features))
    theirs = classes * (centerness[..., None] if decisions == "score" else 1) >= 0.3
    with hcompile.load(folder) as head:
        ours = head(features)[0] == 1
    assert 0.9 < found["agreement"]["positive_decisions"] == (ours & theirs).sum() / (ours | theirs).sum() < 1
    assert found["agreement"]["box_log_error"] < 0.02 and found["mAP"] > 0
    narrow = {"weight_bits": 2, "fine_tune": 0, "rounding": "nearest"}
    coarse = hcompile.verify_head(tiny / "model.pt", **data, **options, heads="integer", **narrow)
    assert "agreement of positive gates is" in coarse.problems()[0]


@pytest.mark.slow
@pytest.mark.parametrize("wrong", [{"activation": "relu"}, {"box_units": "strides"}, {"stride": 8}])
def test_expect_map_catches_a_float_head_that_is_wrong(tiny, data, wrong):
    known = hcompile.verify_head(tiny / "onnx", **data).heads["float"].mAP
    assert not hcompile.verify_head(tiny / "onnx", **data, expect_map=known).problems()
    options = {"activation": "gelu", "heads": "integer"} | wrong
    report = hcompile.verify_head(tiny / "model.pt", **data, **options, expect_map=known)
    assert failures(report)[0] == "float mAP is as expected" and "--activation" in report.problems()[0]


def test_no_detections_and_no_hits_never_pass(tiny, data, tmp_path):
    options = {"activation": "gelu", "heads": "integer", "max_drop": "100%"}
    silent = hcompile.verify_head(tiny / "model.pt", tmp_path / "a", **data, **options, score_threshold=0.999)
    wrong = hcompile.verify_head(tiny / "model.pt", tmp_path / "b", **data, **options, box_units="strides")
    assert silent.heads["integer"].agreement.detections is None
    for report in (silent, wrong):
        assert (report.verdict, report.heads["float"].mAP) == ("fail", 0)
        assert "mAP is 0" in check_named(report, "float head finds the labels").detail
    assert "--score-threshold" in silent.problems()[0] and "--box-units" in wrong.problems()[0]


@pytest.mark.slow
@pytest.mark.parametrize("factor", [100, 0.01])
def test_features_out_of_range_fail_and_name_the_cause(command, tiny, data, factor):
    features = np.load(data["features"])
    features[17] *= factor
    np.save("scaled.npy", features)
    status, printed, _ = command("verify", tiny / "onnx", *flags(data | {"features": "scaled.npy"}))
    assert status == 1 and "1 of 40 images are out of range: the features of image 17.png" in printed
    assert "calibrated range" in printed and "Rounding" not in printed
    assert command("verify", tiny / "model.pt", "--activation=gelu", "--heads=integer", "--features=scaled.npy")[0] == 0


def test_bad_input_is_one_message_and_no_report(command, tiny, data, tmp_path):
    features = np.load(data["features"])
    np.save("narrow.npy", features[:, :7])
    features[3, 0, 0, 0] = np.nan
    np.save("nan.npy", features)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("mine")
    cases = {
        "give --features": {},
        "no head 'tpu'": data | {"heads": "tpu"},
        "--max-drop must be": data | {"max_drop": "5"},
        "--limit must be": data | {"limit": 0},
        "needs --annotations": {"features": data["features"], "expect_map": 0.1},
        "calibration data too": {"features": tiny / "calib.npy"},
        "but these are 7 x 8 x 12": {"features": "narrow.npy"},
        "image 3.png hold NaN": data | {"features": "nan.npy"},
        "one row for each": data | {"features": tiny / "features.npy"},
        "cannot change it": data | {"weight_bits": 4},
        "never writes into": data | {"output": tiny / "onnx/report"},
        "notes.txt": data | {"output": "mine"},
        "format version": data | {"baseline": data["annotations"]},
    }
    for words, options in cases.items():
        status, _, error = command("verify", tiny / "onnx", *flags(options))
        assert (status, error.count("\n")) == (2, 1) and words in error, error
    assert sorted(each.name for each in tmp_path.iterdir()) == ["mine", "nan.npy", "narrow.npy"]


@pytest.mark.slow
def test_a_baseline_catches_a_head_that_got_worse_within_the_limits(tiny, data, tmp_path):
    options = data | {"activation": "gelu", "heads": "integer,onnx", "calib": tiny / "calib.npy"}
    hcompile.verify_head(tiny / "model.pt", tmp_path / "out", **options)
    options["baseline"] = tmp_path / "out/report.json"
    assert check_named(hcompile.verify_head(tiny / "model.pt", **options), "baseline").verdict == "pass"
    assert failures(hcompile.verify_head(tiny / "model.pt", **options, weight_bits=5)) == ["baseline"]
    assert "float mAP" in hcompile.verify_head(tiny / "model.pt", **options, stride=12).problems()[0]
    with pytest.raises(hcompile.InputError, match="other images or labels"):
        hcompile.verify_head(tiny / "model.pt", **options, limit=20)


@pytest.mark.slow
def test_assert_parity(tiny, data, tmp_path):
    assert hcompile.assert_parity(tiny / "onnx", **data).verdict == "unproven"
    with pytest.raises(AssertionError, match=r"(?s)neither show nor rule out.*mismatches"):
        hcompile.assert_parity(tiny / "onnx", **data, strict=True)
    with pytest.raises(AssertionError, match="has changed"):
        hcompile.assert_parity(edited_copy(tiny / "onnx", tmp_path / "edited"), **data)


@pytest.mark.slow
def test_several_sets_give_a_row_each_and_the_worst_verdict(command, tiny, data, tmp_path):
    other = write_set(tiny, tmp_path / "other", 10, seed=4)
    alone = [hcompile.verify_head(tiny / "onnx", **each).heads["onnx"].mAP for each in (data, other)]
    expected = ["--expect-map", hcompile.verify_head(tiny / "onnx", **data).heads["float"].mAP, "--expect-map", 0.001]
    status, printed, _ = command("verify", tiny / "onnx", *flags(data), *flags(other), *expected)
    report = json.loads((tmp_path / "parity/report.json").read_text())
    assert (status, report["images"], report["verdict"]) == (1, 50, "fail")
    assert [each["heads"]["onnx"]["mAP"] for each in report["sets"]] == alone
    assert report["heads"]["onnx"]["mAP"] == pytest.approx(np.mean(alone))
    assert [line.split()[-1] for line in printed.splitlines() if "labels.json " in line] == ["unproven", "fail"]
    status, _, error = command("verify", tiny / "onnx", *flags(data), *flags(other), *flags({"features": "x.npy"}))
    assert status == 2 and "3 sets, but 2 values for annotations" in error


class Backbone:
    """Counts its calls, and is interrupted at one of them."""

    def __init__(self, interrupt_at=None, gain=1):
        self.calls, self.interrupt_at, self.gain = 0, interrupt_at, gain

    def __call__(self, pixels):
        self.calls += 1
        if self.calls == self.interrupt_at:
            raise KeyboardInterrupt
        return self.gain * features_like_a_backbone(1, seed=100 + int(abs(pixels.sum())))


@pytest.mark.slow
def test_an_interrupted_run_resumes_without_the_backbone_unless_something_changed(tiny, data, tmp_path):
    for k in range(40):
        Image.new("RGB", SIZE, (5 * k, 0, 0)).save(tmp_path / f"{k}.png")

    def calls_after_interruption(backbone, meanwhile=lambda: None):
        options = {"annotations": data["annotations"], "images": tmp_path}
        with pytest.raises(KeyboardInterrupt):
            hcompile.verify_head(tiny / "onnx", tmp_path / "out", **options, backbone=Backbone(2 * BATCH + 3))
        meanwhile()
        resumed, calls = (
            hcompile.verify_head(tiny / "onnx", tmp_path / "out", **options, backbone=backbone),
            backbone.calls,
        )
        assert resumed == hcompile.verify_head(tiny / "onnx", **options, backbone=backbone)
        assert not list(tmp_path.glob(".*"))
        return calls

    assert calls_after_interruption(Backbone()) == 1 + 40 - 2 * BATCH
    assert calls_after_interruption(Backbone(gain=0.9)) == 40
    repaint = Image.new("RGB", SIZE, "blue")
    assert calls_after_interruption(Backbone(), lambda: repaint.save(tmp_path / "20.png")) == 1 + 40 - BATCH


def test_stored_features_resume_too(tiny, data, tmp_path, monkeypatch):
    whole, run, sizes = hcompile.verify_head(tiny / "onnx", **data), onnx_int8.Session.__call__, []

    def interrupted_once(session, features):
        sizes.append(len(features))
        if len(sizes) == 3:
            raise KeyboardInterrupt
        return run(session, features)

    monkeypatch.setattr(onnx_int8.Session, "__call__", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        hcompile.verify_head(tiny / "onnx", tmp_path / "out", **data)
    assert hcompile.verify_head(tiny / "onnx", tmp_path / "out", **data) == whole
    assert sizes == [16, 16, 8, 8]


@pytest.mark.slow
def test_the_thread_count_changes_nothing_and_is_left_as_it_was(tiny, data):
    usual, reports = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            reports.append(hcompile.verify_head(tiny / "onnx", **data))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(usual)
    assert reports[0] == reports[1]


@pytest.mark.slow
def test_features_stream_through(tiny, tmp_path):
    features = features_like_a_backbone(8, CHANNELS, (48, 48)).astype(np.float16)
    np.save(tmp_path / "many.npy", np.tile(features, (40, 1, 1, 1)))
    head = hcompile.compile_head(tiny / "model.pt", "onnx-int8", tmp_path / "head", activation="gelu", grid=48)
    tracemalloc.start()
    try:
        assert hcompile.verify_head(head.folder, features=tmp_path / "many.npy", heads="onnx").images == 320
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / "many.npy").stat().st_size * 0.6
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_a_real_head_on_real_features_and_labels(shared, tmp_path):
    truth = json.loads((shared / "data/coco/instances_val.json").read_text())
    truth["images"] = [each for each in truth["images"] if each["file_name"] == "000000000139.jpg"]
    truth["annotations"] = [each for each in truth["annotations"] if each["image_id"] == truth["images"][0]["id"]]
    truth["categories"].sort(key=lambda each: each["id"])
    (tmp_path / "one.json").write_text(json.dumps(truth))
    expected = shared / "heads/expected/small"
    options = {"annotations": tmp_path / "one.json", "features": expected / "features.npy", "activation": "gelu"}
    report = hcompile.assert_parity(shared / "heads/small/box32.pt", **options, heads="integer,onnx")
    wanted = coco_evaluation(truth, as_results(truth, [np.load(expected / "box32.npz")["detections"]])).stats
    np.testing.assert_allclose([*report.heads["float"].coco.values()], wanted, rtol=0, atol=1e-9)
    assert wanted[0] > 0 and report.verdict == "unproven"
