"""Every hcompile command in the manual runs, in a folder that holds small stand-ins for the files it names."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from detectors import prepared, write_detector, write_labels
from marks import need
from pages import examples
from reference import CHANNELS, CLASSES, make_state
from scenery import write_images

import hcompile
from hcompile.data.features import open_features

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RUN_ELSEWHERE = {"tutorial.md"}
WITH_WHOLE_PYTHON_EXAMPLES = {"README.md", "commands.md", "heads.md", "loihi.md"}
NEEDS = {"c.md": "cc", "detectors.md": "cc", "verilog.md": "verilator"}
BACKBONE, GRID, SIZE = "facebook/dinov2-small", 8, (96, 64)
OWN_HEAD = """
from torch import nn

class MyHead(nn.Module):
    def __init__(self, channels, classes):
        super().__init__()
        self.out = nn.Linear(channels, classes + 5)

    def forward(self, x):
        y = self.out(x.flatten(2).transpose(1, 2))
        return y[..., 5:], y[..., 1:5], y[..., 0]
"""


def commands(page):
    lines = "".join(examples(page, "", "sh")).replace("\\\n", " ").replace("--grid 32", f"--grid {GRID}").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("hcompile ")]


def save_head(kind, path):
    record = {"format_version": 1, "activation": "gelu", "grid": [GRID, GRID]}
    torch.save({"state_dict": make_state(kind), "hcompile": record}, path)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    folder, names = tmp_path_factory.mktemp("manual"), [f"{k}.png" for k in range(36)]
    torch.manual_seed(0)
    sizes = {"hidden_size": CHANNELS, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=32, patch_size=4, **sizes)
    transformers.ViTModel(config, add_pooling_layer=False).save_pretrained(folder / BACKBONE)  # found before the hub's
    (folder / BACKBONE / "preprocessor_config.json").write_text(json.dumps({"image_mean": 0.5, "image_std": 0.5}))
    write_images(folder / "val", names, SIZE)
    (folder / "calib").mkdir()
    for name in names[20:]:
        (folder / "val" / name).rename(folder / "calib" / name)
    for source, array in (("calib", "calib.npy"), ("val", "val.npy")):
        hcompile.extract_features(folder / source, str(folder / BACKBONE), folder / f"{source}_features", grid=GRID)
        stored = open_features(folder / f"{source}_features", None)
        np.save(folder / array, [stored[k] for k in range(len(stored))])
    save_head("box32", folder / "model.pt")
    hcompile.compile_head(folder / "model.pt", "onnx-int8", folder / "head", calib=folder / "calib.npy")
    hcompile.compile_head(folder / "head", "lava", folder / "model_lava")
    found = hcompile.load(folder / "head").detect(np.load(folder / "val.npy"), [SIZE] * 20)
    labels = {
        "images": [{"id": k, "file_name": n, "width": SIZE[0], "height": SIZE[1]} for k, n in enumerate(stored.names)],
        "categories": [{"id": k, "name": f"kind {k}" if k else "person"} for k in range(CLASSES)],
        "annotations": [
            {"image_id": k, "category_id": kind, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for k, rows in enumerate(found)
            for kind in range(CLASSES)
            for x1, y1, x2, y2 in rows[rows[:, 5] == kind][:2, :4].tolist()
        ],
    }
    (folder / "val.json").write_text(json.dumps(labels))
    copies = {
        "val.json": "instances_val.json train.json coco/train.json aquarium/train/_annotations.coco.json "
        "aquarium/valid/_annotations.coco.json",
        "val.npy": "features.npy",
        "val": "photos",
        "head": "coco_head aquarium_head",
        "val_features": "cache coco_cache aquarium_cache",
    }
    for source, places in copies.items():
        for place in (folder / each for each in places.split()):
            place.parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if (folder / source).is_dir() else shutil.copyfile)(folder / source, place)
    write_detector(folder / "FastestDet.onnx")
    np.save(folder / "inputs.npy", prepared(folder / "calib"))
    hcompile.compile_head(
        folder / "FastestDet.onnx", "onnx-int8", folder / "own", calib=folder / "calib", decoder="fastestdet"
    )
    write_labels(folder / "labels.json", hcompile.run_head(folder / "own", images=folder / "val"), SIZE)
    (folder / "my_decoder.py").write_text(examples(ROOT / "docs/detectors.md", "python")[-1])
    (folder / "my_head.py").write_text(OWN_HEAD)
    (folder / "hcompile.toml").write_text("[train]\nsteps = 20\n[arena]\nsteps = 20\n[budget]\nfine-tune = 0\n")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if commands(p) and p.name not in RUN_ELSEWHERE], ids=lambda p: p.name
)
def test_the_commands_run(page, stand_ins, command, tmp_path):
    if page.name in NEEDS:
        need(NEEDS[page.name])
    shutil.copytree(stand_ins, tmp_path, dirs_exist_ok=True)
    hcompile.extract_features("val", BACKBONE, "val_cache", grid=GRID)
    if page.name == "nir.md":
        save_head("prototype", "model.pt")
    for arguments in commands(page):
        if arguments[0] in ("train", "fit"):
            Path("model.pt").unlink(missing_ok=True)  # neither replaces a checkpoint that it did not write
        if arguments[0] == "prune":
            shutil.copyfile(stand_ins / "model.pt", "model.pt")  # the labels are this head's
        status, output, complaint = command(*arguments)
        assert status == 0, (arguments, output, complaint)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if p.name in WITH_WHOLE_PYTHON_EXAMPLES], ids=lambda p: p.name)
def test_the_python_examples_run(page, stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "here"))
    assert examples(page, "python")
    for example in examples(page, "python"):
        exec(example, {"__name__": "example"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_tables_are_filled(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor
    assert not re.findall(r"<!-- ([\w -]+) -->\s*<!-- /", text)


def test_ci_runs_the_readmes_test_command():
    (line,) = (line for line in "".join(examples(ROOT / "README.md", "sh")).splitlines() if "pytest" in line)
    assert line in (ROOT / ".ci/run").read_text()
