"""What a user would write instead of `hcompile verify`: torch, ONNX Runtime, the shipped decoder and pycocotools.

Arguments: CHECKPOINT ARTIFACT FEATURES.npy ANNOTATIONS RESULT.json. The features repeat if there are more images.
"""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import peers
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

checkpoint, artifact, features, annotations, result = map(Path, sys.argv[1:])
head, labels = peers.read_head(checkpoint), COCO(annotations)
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = torch.get_num_threads()
options.add_session_config_entry("session.force_spinning_stop", "1")  # or its idle threads slow torch down
session = onnxruntime.InferenceSession(artifact / "model.onnx", options)
decoder = runpy.run_path(artifact / "decode.py")["Decoder"].from_manifest()
category_ids, rows = sorted(labels.cats), np.load(features, mmap_mode="r")

found = {"float": [], "onnx": []}
for k, image in enumerate(labels.dataset["images"]):
    batch = torch.tensor(rows[k % len(rows), None]).float()
    with torch.inference_mode():
        outputs = {
            "float": [each.numpy() for each in head(batch)],
            "onnx": session.run(None, {"features": batch.numpy()}),
        }
    for name, output in outputs.items():
        detections = decoder(*(each[0] for each in output), image["width"], image["height"])
        found[name] += [
            {
                "image_id": image["id"],
                "category_id": category_ids[int(kind)],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "score": score,
            }
            for x1, y1, x2, y2, score, kind in detections.tolist()
        ]

maps = {}
for name, detections in found.items():
    evaluation = COCOeval(labels, labels.loadRes(detections), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    maps[name] = evaluation.stats[0]
result.write_text(json.dumps(maps))
