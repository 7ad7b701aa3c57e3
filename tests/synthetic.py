"""Made-up labelled features that a head can learn from, and a scorer that shares no code with training."""

import json

import numpy as np
import torch
from parity_cases import coco_evaluation

import hcompile

CHANNELS, GRID, SIZE = 24, (16, 20), (640, 480)  # at stride 16 an image is halved, and leaves a row of padding
CATEGORIES = {0: "things", 2: "cat", 5: "dog", 9: "owl"}  # with Roboflow's unused parent, and COCO's gaps
NAMES = ["cat", "dog", "owl"]


def write_labelled(folder, images=40, seed=0, mixed=True):
    """Within a box, the features hold its class and the log distances to its sides; if `mixed`, in every channel."""
    random = np.random.default_rng(seed)
    rows, columns = (np.indices(GRID) + 0.5) * 32
    facts, labels = np.zeros((images, CHANNELS, *GRID)), []
    for image in range(images):
        for left in (0, 320):
            kind, (width, height) = random.integers(3), random.uniform(80, 300, 2)
            x, y = left + random.uniform(0, 320 - width), random.uniform(0, 480 - height)
            sides = np.stack([columns - x, rows - y, x + width - columns, y + height - rows])
            inside = sides.min(axis=0) > 0
            facts[image, kind] += 2 * inside
            facts[image, 3:7] += np.log(np.maximum(sides, 1) / 64) * inside
            facts[image, 7] += 3 * sides.min(axis=0) / sides.max(axis=0) * inside
            box = [x, y, width, height]
            labels.append({"image_id": image, "category_id": (2, 5, 9)[kind], "bbox": box, "area": width * height})
    facts += random.normal(0, 0.05, facts.shape)
    facts[:, 8:] += random.normal(0, 0.5, facts[:, 8:].shape)
    if mixed:
        rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((CHANNELS, CHANNELS)))[0]
        facts = np.einsum("dc,nchw->ndhw", rotation, facts)
    content = {
        "info": {},
        "images": [{"id": k, "file_name": f"{k}.jpg", "width": SIZE[0], "height": SIZE[1]} for k in range(images)],
        "categories": [{"id": id_, "name": name} for id_, name in CATEGORIES.items()],
        "annotations": [{"id": k + 1, "iscrowd": 0, **each} for k, each in enumerate(labels)],
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "labels.json").write_text(json.dumps(content))
    np.save(folder / "features.npy", facts.astype(np.float16))
    return {"annotations": folder / "labels.json", "features": folder / "features.npy"}


def compiled(checkpoint, **options):
    return hcompile.compile_head(checkpoint, "onnx-int8", checkpoint.with_suffix(""), **options).folder


def coco_map(folder, labelled):
    """A compiled head's mAP, by pycocotools."""
    return coco_evaluation(
        json.loads(labelled["annotations"].read_text()), hcompile.run_head(folder, **labelled)
    ).stats[0]


def weights(path):
    return torch.load(path)["state_dict"]
