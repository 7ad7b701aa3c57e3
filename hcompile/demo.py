"""hcompile demo: a shipped head, compiled to both targets and verified on scenes made up on the spot."""

import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import hcompile
from hcompile.compiler.frontend.head import read_head
from hcompile.compiler.ir.floatgraph import FloatGraph
from hcompile.files import write_array, write_json
from hcompile.outputs import check_replaceable, replacing_folder
from hcompile.runtime.decode import Decoder
from hcompile.terminal import say
from hcompile.verify.render import render_text

HEAD = Path(__file__).with_name("demo_head.pt")
GRID, STRIDE = 4, 16  # the least that three bands take, so that many scenes cost little
FRAME = GRID * STRIDE
SETTINGS: dict[str, Any] = {"activation": "gelu", "grid": GRID}
# The interval allows for one scene and for three hits that go otherwise. Each is a quarter of the default --max-drop.
SCENES, OBJECTS = 400, 3
CALIBRATION_SCENES, CLASSES, FITTING_STEPS = 48, 5, 30
KIND = "demo"


def run_demo(output: Path | None) -> int:
    if output:
        check_replaceable(output, KIND)
    say("The head is Cofiber Threshold box32, trained on COCO with DINOv2-small features.")
    say("The demo makes up its own labelled scenes: noise, tuned until the float head finds given boxes in it.")
    say("They test that compiling keeps those boxes. They are easy, so their mAP says nothing about photographs.")
    if lava := os.environ.get("HCOMPILE_LAVA"):
        os.environ["HCOMPILE_LAVA"] = str(Path(lava).resolve())  # the demo works in another folder
    with ExitStack() as stack:
        folder = stack.enter_context(replacing_folder(output, KIND) if output else tempfile.TemporaryDirectory())
        # The folder moves or goes when it is done, so what is in it must name its files by relative paths.
        stack.callback(os.chdir, Path.cwd())
        os.chdir(str(folder))
        model = shutil.copyfile(HEAD, "model.pt")
        features, boxes = make_scenes(read_head(model, SETTINGS).on_grid(None)[0], SCENES + CALIBRATION_SCENES)
        write_json(Path("scenes.json"), as_coco(boxes[:SCENES]))
        write_array(Path("scenes.npy"), features[:SCENES])
        write_array(Path("calib.npy"), features[SCENES:])
        hcompile.compile_head(model, "onnx-int8", "model_onnx_int8", calib="calib.npy", **SETTINGS)
        hcompile.compile_head("model_onnx_int8", "lava", "model_lava")
        say("Compiled it to ONNX and to Lava. Lava runs on its simulator.")
        report = hcompile.verify_head(
            "model_lava",
            "parity",
            annotations="scenes.json",
            features="scenes.npy",
            heads="float,integer,onnx,spiking",
            progress=True,
        )
    report.sets[0].name = "made-up scenes"
    print(f"\n{render_text(report)}")
    say(f"All of it is in {output}." if output else "To keep the models and the reports, add -o DIR.")
    return int(bool(report.problems()))


def make_scenes(head: FloatGraph, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Random boxes, and noise nudged by gradient descent until the float head finds them in it.

    Returns features, and [scene, object] rows of x1, y1, x2, y2 and class.
    """
    random = np.random.default_rng(0)
    points = Decoder({"grid": (GRID, GRID), "stride": STRIDE}, [(1, GRID, GRID)]).centres
    inner = np.flatnonzero((np.abs(points - FRAME / 2) < STRIDE).all(axis=1))
    # A scene's objects differ in location and in class, so that none hides another.
    places, kinds = (random.permuted(np.tile(x, (count, 1)), axis=1)[:, :OBJECTS] for x in (inner, range(CLASSES)))
    distances = random.uniform(STRIDE, 1.5 * STRIDE, (count, OBJECTS, 4))
    boxes = np.dstack([points[places] - distances[..., :2], points[places] + distances[..., 2:], kinds])
    at = np.arange(count)[:, None], places

    features = torch.tensor(random.standard_normal((count, head.input.channels, GRID, GRID), np.float32))
    optimiser = torch.optim.Adam([features.requires_grad_()], lr=0.13, betas=(0.5, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, FITTING_STEPS)
    for _ in range(FITTING_STEPS):
        values = head.evaluate(features)
        classes, box_logs, centerness = (
            torch.cat([values[band].flatten(1, 2) for band in output.values], 1) for output in head.outputs.values()
        )
        scores = classes.sigmoid() * centerness.sigmoid()
        present = torch.zeros_like(scores)
        present[(*at, kinds)] = 1
        loss = F.binary_cross_entropy(scores, present, reduction="sum")
        loss = loss + 8 * (box_logs[at] - torch.tensor(np.log(distances)).float()).square().sum()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return features.detach().numpy(), boxes


def as_coco(boxes: np.ndarray) -> dict[str, object]:
    return {
        "images": [{"id": k, "file_name": f"scene {k}", "width": FRAME, "height": FRAME} for k in range(len(boxes))],
        "categories": [{"id": k, "name": f"class {k}"} for k in range(80)],
        "annotations": [
            {"image_id": k, "category_id": int(kind), "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for k, scene in enumerate(boxes.tolist())
            for x1, y1, x2, y2, kind in scene
        ],
    }
