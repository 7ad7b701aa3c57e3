"""hcompile demo: a shipped head, compiled to both targets and verified on scenes made up on the spot."""

import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

import hcompile
from hcompile.compiler.frontend.head import read_head
from hcompile.compiler.ir.floatgraph import FloatGraph
from hcompile.files import write_array, write_json
from hcompile.outputs import check_replaceable, replacing_folder
from hcompile.runtime.decode import Decoder
from hcompile.terminal import say
from hcompile.verify.render import render_text

HEAD = Path(__file__).with_name("demo_head.pt")
SETTINGS: dict[str, Any] = {"activation": "gelu", "grid": 16}
SCENES, CALIBRATION_SCENES = 32, 16
OBJECTS, CLASSES, FITTING_STEPS = 3, 5, 30
FRAME = 256
KIND = "demo"


def run_demo(output: Path | None) -> int:
    if output:
        check_replaceable(output, KIND)
    say("The head is Cofiber Threshold box32, trained on COCO with DINOv2-small features.")
    say("No backbone is downloaded: the demo makes up its own labelled scenes, so their mAP says nothing about COCO.")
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
    if report.verdict == "unproven":
        say(f"That is expected: {SCENES} scenes show that the targets are exact, but are too few to bound mAP to 1%.")
    say(f"All of it is in {output}." if output else "To keep the models and the reports, add -o DIR.")
    return int(bool(report.problems()))


def make_scenes(head: FloatGraph, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Random boxes, and noise nudged by gradient descent until the float head finds them in it.

    Returns features, and [scene, object] rows of x1, y1, x2, y2 and class.
    """
    random = np.random.default_rng(0)
    centres, halves = random.uniform(50, FRAME - 50, (count, OBJECTS, 2)), random.uniform(20, 50, (count, OBJECTS, 2))
    boxes = np.concatenate(
        [centres - halves, centres + halves, random.integers(0, CLASSES, (count, OBJECTS, 1))], axis=2
    )
    points = Decoder({"grid": head.input.grid, "stride": 16}, [(1, *head.input.grid)]).centres
    nearest = np.linalg.norm(points - centres[:, :, None], axis=3).argmin(axis=2)
    distances = np.concatenate([points[nearest] - boxes[..., :2], boxes[..., 2:4] - points[nearest]], axis=2)
    at = np.arange(count)[:, None], nearest

    features = torch.tensor(random.standard_normal((count, head.input.channels, *head.input.grid), np.float32))
    optimiser = torch.optim.Adam([features.requires_grad_()], lr=0.03)
    for _ in range(FITTING_STEPS):
        values = head.evaluate(features)
        classes, box_logs, _ = (values[output.values[0]].flatten(1, 2) for output in head.outputs.values())
        loss = (classes[(*at, boxes[..., 4].astype(int))] - 1).square().sum()
        loss = loss + 30 * (box_logs[at] - torch.tensor(np.log(distances)).float()).square().sum()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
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
