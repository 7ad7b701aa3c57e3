"""What `verify` says is wrong, and whether its advice works when followed."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from parity_cases import check_named, failures, flags, write_set
from reference import CHANNELS, features_like_a_backbone, make_state

import hcompile
from hcompile.compiler.ir import interpreter
from hcompile.verify import tables

DOCS = Path(__file__).parents[1] / "docs"


@pytest.fixture(scope="module")
def data(tiny, tmp_path_factory):
    return write_set(tiny, tmp_path_factory.mktemp("set"), 40)


@pytest.fixture(scope="module")
def options(tiny):
    return {"heads": "integer", "activation": "gelu", "calib": tiny / "calib.npy", "fine_tune": 0}


def notes(report):
    return " ".join(report.sets[0].notes)


def advised(pattern, text):
    (found,) = set(re.findall(pattern, text))
    return found


def edited_labels(data, path, edit):
    truth = json.loads(data["annotations"].read_text())
    edit(truth)
    path.write_text(json.dumps(truth))
    return data | {"annotations": path}


def test_a_loss_names_the_rounding_and_the_classes(tiny, data, options):
    report = hcompile.verify_head(tiny / "model.pt", **data, **options, weight_bits=2, extra_bits=0, rounding="nearest")
    assert failures(report) == ["integer agrees with float", "integer keeps mAP"]
    assert "Rounding the weights of band" in notes(report) and "raise --weight-bits from 2" in notes(report)
    losses = np.subtract(report.heads["float"].class_AP, report.heads["integer"].class_AP)
    assert f"lost most AP: kind {losses.argmax()} " in notes(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    "narrow", [{"weight_bits": 3}, {"activation_bits": 3}, {"weight_bits": 3, "activation_bits": 4}]
)
def test_raising_the_named_widths_mends_a_loss_and_the_named_drop_accepts_it(tiny, data, options, narrow):
    def run(**changes):
        return hcompile.verify_head(tiny / "model.pt", features=data["features"], **options, **narrow | changes)

    report = run()
    raised = re.findall(r"raise --(\w+)-bits from (\d+) to (\d+)", notes(report))
    assert report.verdict == "fail" and {f"{name}_bits": int(bits) for name, bits, _ in raised} == narrow
    assert not run(**{f"{name}_bits": int(bits) for name, _, bits in raised}).problems()
    assert not run(max_drop=advised(r"give --max-drop ([\d.]+%)", notes(report))).problems()


@pytest.mark.slow
def test_narrow_sums_are_blamed_on_the_accumulator(tiny, data, options, tmp_path, monkeypatch):
    """As in a folder of 0.1.0, whose narrow sums saturate, and whose manifest has no errors."""
    settings = {"activation": "gelu", "calib": tiny / "calib.npy", "accumulator_bits": 16}
    folder = hcompile.compile_head(tiny / "model.pt", "onnx-int8", tmp_path / "head", **settings).folder
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"errors": {}}))
    with monkeypatch.context() as patch:
        patch.setattr(interpreter, "run", lambda *given, run=interpreter.run: tuple(x.clip(-2) for x in run(*given)))
        report = hcompile.verify_head(folder, **data, heads="integer")
    assert report.verdict == "fail" and "leave out --accumulator-bits" in notes(report)
    assert "With sums of 16 bits" in notes(report) and "not this checkpoint" not in notes(report)
    assert not hcompile.verify_head(tiny / "model.pt", **data, **options).problems()


@pytest.mark.slow
def test_unlike_features_are_blamed_and_calibrating_on_their_like_mends_it(tiny, options):
    def small(seed):
        return features_like_a_backbone(12, seed=seed) * 0.1

    report = hcompile.verify_head(tiny / "onnx", features=small(5))
    assert report.verdict == "fail" and "give --calib the features of other images like these" in notes(report)
    assert not hcompile.verify_head(tiny / "model.pt", features=small(5), **options | {"calib": small(6)}).problems()


def test_the_drop_that_unproven_names_passes_and_a_smaller_one_does_not(command, tiny, data):
    status, printed, _ = command("verify", tiny / "onnx", *flags(data), "--strict")
    drop = advised(r"would pass with --max-drop ([\d.]+)%", printed)
    assert status == 1 and f"rule out a drop of {drop}% or more" in printed
    assert json.loads(Path("parity/report.json").read_text())["sets"][0]["least_max_drop"] == pytest.approx(
        float(drop) / 100
    )
    assert command("verify", tiny / "onnx", *flags(data), "--strict", "--max-drop", f"{drop}%")[0] == 0
    assert hcompile.verify_head(tiny / "onnx", **data, max_drop=f"{float(drop) - 0.1}%").verdict == "unproven"


@pytest.mark.slow
def test_what_is_not_measured_says_how_to_measure_it(tiny, data):
    assert "give --annotations" in hcompile.verify_head(tiny / "onnx", features=data["features"]).problems(True)[0]
    assert "add integer" in hcompile.verify_head(tiny / "onnx", **data, heads="float").problems(True)[0]
    alone = hcompile.verify_head(tiny / "onnx", **data, heads="onnx")
    exactness = check_named(alone, "onnx equals integer").detail
    assert "in 16 images (a sample; give --heads integer,onnx for all 40)" in exactness
    both = hcompile.verify_head(tiny / "onnx", **data, heads="onnx,integer", max_drop="30%")
    assert both.verdict == "pass" and check_named(both, "onnx equals integer").detail.endswith("in 40 images")


def count_named(report):
    return int(advised(r"About ([\d,]+) images", report.problems(strict=True)[0]).replace(",", ""))


@pytest.mark.slow
@pytest.mark.parametrize(("images", "seed"), [(3, 0), (3, 1), (10, 2), (10, 3)])
def test_as_many_new_images_as_unproven_asks_for_settle_it(tiny, tmp_path, images, seed):
    def run(count, seed):
        data = write_set(tiny, tmp_path / str(seed), count, seed=10 + seed)
        return hcompile.verify_head(tiny / "onnx", **data, heads="onnx", max_drop="5%")

    count = count_named(run(images, seed))
    assert images < count < 2000 and run(count, 100 + seed).verdict == "pass"


@pytest.mark.slow
def test_a_more_exact_head_needs_fewer_images_though_both_intervals_are_at_their_least(tiny, data, options):
    fine, usual = (
        hcompile.verify_head(tiny / "model.pt", **data, **options, limit=2, activation_bits=bits) for bits in (16, 8)
    )
    reaches = [each.heads["integer"].interval.change - each.heads["integer"].interval.low for each in (fine, usual)]
    assert reaches == pytest.approx([0.5, 0.5]) and count_named(fine) < count_named(usual)


def other_images(truth):
    for box in truth["annotations"]:
        box["image_id"] = (box["image_id"] + 1) % len(truth["images"])


def other_units(truth):
    for box in truth["annotations"]:
        box["bbox"] = [each / 2 for each in box["bbox"]]


@pytest.mark.parametrize("edit", [other_images, other_units])
def test_labels_that_are_not_these_images_fail_and_name_the_causes(command, tiny, data, tmp_path, edit):
    status, printed, _ = command("verify", tiny / "onnx", *flags(edited_labels(data, tmp_path / "other.json", edit)))
    assert status == 1 and "so parity shows nothing" in printed and "would settle" not in printed
    assert all(words in printed for words in ("better than chance", "labels' order", "backbone", "--classes"))


@pytest.mark.slow
def test_a_weak_head_is_not_mistaken_for_chance(tiny, data, tmp_path):
    def hide_most(truth):
        other_images(truth | {"annotations": [box for box in truth["annotations"] if box["id"] % 4]})

    report = hcompile.verify_head(tiny / "onnx", **edited_labels(data, tmp_path / "weak.json", hide_most))
    assert 0 < report.heads["float"].mAP < 0.1 and not report.problems()


def test_the_report_names_cocos_cap(tiny, data, tmp_path):
    state = make_state("prototype")
    state["cls_bias"][0], state["cls_bias"][1:], state["ctr_bias"][:] = 4, -20, 4
    state["reg_weight"][:], state["reg_bias"][:] = 0, np.log(7)
    torch.save(state, tmp_path / "all.pt")
    boxes = [[16 * x + 1, 16 * y + 1, 14, 14] for x in range(15) for y in range(10)]
    truth = {
        "images": [{"id": 0, "file_name": "0.png", "width": 240, "height": 160}],
        "categories": [{"id": k, "name": str(k)} for k in range(len(state["cls_bias"]))],
        "annotations": [{"image_id": 0, "category_id": 0, "bbox": box} for box in boxes],
    }
    (tmp_path / "crowd.json").write_text(json.dumps(truth))
    given = {"annotations": tmp_path / "crowd.json", "features": features_like_a_backbone(1, CHANNELS, (10, 15))}
    report = hcompile.verify_head(tmp_path / "all.pt", **given, heads="integer", max_detections=300)
    assert report.heads["float"].mAP == pytest.approx(2 / 3, abs=0.01)
    assert "COCO's cap: mAP counts only the best 100 detections of a class" in notes(report)
    assert "COCO's cap" not in notes(hcompile.verify_head(tiny / "onnx", **data))


@pytest.mark.slow
def test_the_map_that_the_table_prints_is_accepted(command, tiny, data):
    printed = command("verify", tiny / "onnx", *flags(data))[1]
    status, printed, _ = command(
        "verify", tiny / "onnx", *flags(data), "--expect-map", advised(r"\nfloat +(\S+)", printed)
    )
    assert status == 0 and "as expected" in printed


@pytest.mark.slow
def test_a_target_that_is_not_exact_is_held_to_the_limits_alone(tiny, data, options, monkeypatch):
    def run(target):
        return hcompile.verify_head(tiny / "model.pt", **data, **options | {"heads": None}, target=target)

    report = run("onnx-qdq")
    assert not report.problems() and report.mismatches == {} and "qdq target is not bit-exact" in notes(report)
    assert [check.name for check in report.sets[0].checks][2:] == ["qdq agrees with float", "qdq keeps mAP"]
    assert report.heads["qdq"].agreement != report.heads["integer"].agreement
    backend = hcompile.targets.get_target("onnx-qdq")

    class Enlarging(backend.start):
        def __call__(self, features):
            classes, boxes, centerness = super().__call__(features)
            return classes, boxes + 0.2, centerness

    monkeypatch.setattr(backend, "start", Enlarging)
    report = run("onnx-qdq")
    assert failures(report) == ["qdq agrees with float", "qdq keeps mAP"]
    assert not run(advised(r"--target (\S+)", notes(report))).problems()


def test_the_manual_defines_every_column_and_limit(tiny, data):
    report = hcompile.verify_head([tiny / "onnx"] * 2, **data, limit=4)
    own, manual = report.sets[0], (DOCS / "parity.md").read_text()
    shown = [*tables.set_tables(own), tables.coco_table(own), tables.class_table(own), tables.domain_table(report)]
    headings = {re.sub(f"^({'|'.join(own.heads)}) ", "", cell) for table in shown for cell in table[0]}
    words = [*headings, *(limit.measure for limit in own.heads["onnx"].limits)]
    assert [each for each in words if f"`{each}`" not in manual] == []
