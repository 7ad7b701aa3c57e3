"""The float and ONNX columns of `hcompile verify`, beside a plain script, on the val images repeated."""

import json
import tempfile
from pathlib import Path

import common
import numpy as np

from hcompile.data import cache
from hcompile.files import write_json


def write_repeated(arguments, folder):
    """Annotations and a feature cache. A cache stores features by content, so the repeats take no room."""
    truth = json.loads(common.annotations(arguments, arguments.head, "val").read_text())
    originals = truth["images"][: arguments.images]
    boxes = {
        image["id"]: [box for box in truth["annotations"] if box["image_id"] == image["id"]] for image in originals
    }
    images, annotations, rows = [], [], []
    for k in range(arguments.images):
        image = originals[k % len(originals)]
        images.append(image | {"id": k, "file_name": f"{k}.jpg"})
        annotations += [
            box | {"image_id": k, "id": n} for n, box in enumerate(boxes[image["id"]], len(annotations) + 1)
        ]
        rows.append(cache.Row(f"{k}.jpg", (image["width"], image["height"]), f"{image['id']:064x}"))
    write_json(folder / "labels.json", truth | {"info": {}, "images": images, "annotations": annotations})
    (folder / "cache").mkdir()
    for k, row in enumerate(rows[: len(originals)]):
        np.save(cache.row_path(folder / "cache", row), common.features(arguments, arguments.head, "val")[k])
    shape = common.features(arguments, arguments.head, "val").shape[1:]
    index = cache.Index(backbone="", probe=[], grid=shape[1:], letterbox="top-left", folder=".", images=rows)
    write_json(folder / "cache" / cache.INDEX, index)
    return shape


def main():
    parser = common.make_parser(__doc__)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--head", default="base/box32", choices=common.COCO_HEADS)
    arguments = parser.parse_args()
    checkpoint = common.checkpoint(arguments, arguments.head)
    calibration, features = (common.features_path(arguments, arguments.head, split) for split in ("calib", "val"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shape, head, labels = write_repeated(arguments, folder), folder / "head", folder / "labels.json"
        common.run_hcompile(checkpoint, "--target=onnx-int8", "--activation=gelu", "--calib", calibration, "-o", head)
        data = ["--annotations", labels, "--features", folder / "cache"]
        ours = common.run_hcompile("verify", head, *data, "--heads=float,onnx", "-o", folder / "parity")
        script = Path(__file__).with_name("verify_plainly.py")
        plain = common.run_python(script, checkpoint, head, features, labels, folder / "plain.json")
        our_maps = {
            name: own["mAP"] for name, own in json.loads((folder / "parity/report.json").read_text())["heads"].items()
        }
        plain_maps = json.loads((folder / "plain.json").read_text())
    assert abs(our_maps["onnx"] - plain_maps["onnx"]) < 1e-9, (our_maps, plain_maps)
    rows = [["", "seconds", "CPU seconds", "peak GB", "float mAP %", "ONNX mAP %"]]
    for title, (wall, cpu, peak), maps in (("`hcompile verify`", ours, our_maps), ("plain script", plain, plain_maps)):
        rows.append(
            [
                title,
                f"{wall:.0f}",
                f"{cpu:.0f}",
                f"{peak * 2**20 / 1e9:.2f}",
                *(f"{100 * each:.4f}" for each in maps.values()),
            ]
        )
    rows.append(["ratio", *(f"{a / b:.2f}" for a, b in zip(ours, plain, strict=True)), "", ""])
    note = f"`{arguments.head}` on {arguments.images:,} images of {' x '.join(map(str, shape))}; {common.hardware()}."
    common.publish(arguments, "results/parity.md", "speed", rows, note)


if __name__ == "__main__":
    main()
