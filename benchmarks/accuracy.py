"""Error and mAP of every head at each weight width, beside ONNX Runtime's quantizers and NNCF."""

import json
import tempfile
from pathlib import Path

import common
import numpy as np
import peers

import hcompile
from hcompile.compiler.ir.storage import weight_bytes
from hcompile.data.labels import read_dataset
from hcompile.verify.matching import match
from hcompile.verify.scoring import coco_figures

OURS = {
    "8-bit": {},
    "uncalibrated": {"calib": None},
    "8-bit, 16-bit activations": {"activation_bits": 16},
    "4-bit": {"weight_bits": 4},
    "ternary": {"weight_bits": 2},
}
PEERS = ("ORT static", "ORT dynamic", "OpenVINO int8")
ERROR_IMAGES = 16


def measure(arguments, name, known):
    path, calibration = common.checkpoint(arguments, name), common.features(arguments, name, "calib")
    runners, sizes = {"float": peers.start("torch", path, calibration, None)}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for number, (form, options) in enumerate(each for each in OURS.items() if each[0] not in known):
            options = {"calib": calibration, "activation": "gelu", "grid": calibration.shape[2:], **options}
            artifact = hcompile.compile_head(path, "onnx-int8", Path(scratch, str(number)), **options)
            runners[form], sizes[form] = hcompile.load(artifact.folder, threads=1), weight_bytes(artifact.program.graph)
        runners |= {
            peer: peers.start(peer, path, calibration, arguments.cache / name) for peer in PEERS if peer not in known
        }
    dataset, decoder = read_dataset(common.annotations(arguments, name, "val")), artifact.program.decoder()
    images = common.features(arguments, name, "val")
    detections, squares = {form: [] for form in runners}, {form: [] for form in runners}
    for index, sample in enumerate(dataset.samples):
        image = np.asarray(images[index : index + 1], np.float32)
        found = {form: [np.array(output[0]) for output in run(image)] for form, run in runners.items()}
        for form, outputs in found.items():
            detections[form].append(decoder(*outputs, *sample.size))
            if index >= len(images) - ERROR_IMAGES:
                squares[form].append(
                    [np.mean((a - b) ** 2, dtype=float) for a, b in zip(outputs, found["float"], strict=True)]
                )
    categories = dataset.category_ids(artifact.program.class_count)
    return {
        form: {
            "mAP": coco_figures(match(dataset.samples, categories, detections[form]))["AP"],
            "errors": np.sqrt(np.mean(squares[form], axis=0)).tolist(),
            "bytes": sizes.get(form),
        }
        for form in runners
    }


def publish(arguments, results):
    def errors(result):
        return "{:.4f} / {:.4f}".format(*result["errors"])

    def ratios(forms, form):
        return " / ".join(f"{forms[form]['errors'][k] / forms['ORT static']['errors'][k]:.2f}" for k in range(2))

    rows = [["head", "float mAP", "mAP", "error", "of ORT static's", "uncalibrated mAP", "error", "of ORT static's"]]
    for name, forms in results.items():
        rows.append([f"`{name}`", f"{100 * forms['float']['mAP']:.2f}"])
        for form in ("8-bit", "uncalibrated"):
            rows[-1] += [f"{100 * forms[form]['mAP']:.2f}", errors(forms[form]), ratios(forms, form)]
    common.publish(arguments, "results/accuracy.md", "defaults", rows, f"{common.hardware()}.")

    columns = ["8-bit, 16-bit activations", "8-bit", "4-bit", "ternary", *PEERS]
    rows = [["head", *(each.replace("OpenVINO int8", "NNCF") for each in columns)]]
    for name, forms in results.items():
        cells = [(forms[form], f"<br>{forms[form]['bytes']:,} B" if form in OURS else "") for form in columns]
        rows.append([f"`{name}`", *(f"{x['errors'][0]:.4f}<br>{100 * x['mAP']:.2f}{size}" for x, size in cells)])
    pooled = {form: sum(forms[form]["mAP"] for forms in results.values()) for form in ("float", *columns)}
    rows.append(["mAP kept, pooled", *(f"{pooled[form] / pooled['float']:.1%}" for form in columns)])
    common.publish(arguments, "results/accuracy.md", "widths", rows)


def main():
    parser = common.make_parser(__doc__)
    parser.add_argument("--cache", type=Path, required=True, help="keeps the peers' models and each head's results")
    parser.add_argument("--heads", nargs="+", default=common.HEADS)
    arguments, results = parser.parse_args(), {}
    for name in arguments.heads:
        kept = arguments.cache / name / "accuracy.json"
        results[name] = json.loads(kept.read_text()) if kept.exists() else {}
        if OURS.keys() - results[name].keys():
            kept.parent.mkdir(parents=True, exist_ok=True)
            results[name] |= measure(arguments, name, results[name])
            kept.write_text(json.dumps(results[name]))
    publish(arguments, results)


if __name__ == "__main__":
    main()
