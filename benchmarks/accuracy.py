"""Error and mAP of every head at default settings, or of a few at other widths, beside other quantizers."""

import json
import tempfile
from pathlib import Path

import common
import numpy as np
import peers

import hcompile
from hcompile.compiler.ir.ranges import prove
from hcompile.compiler.ir.storage import weight_bytes
from hcompile.data.labels import read_dataset
from hcompile.verify.matching import match
from hcompile.verify.scoring import coco_figures

DEFAULTS = {"8-bit": {}, "uncalibrated": {"calib": None}}
WIDTHS = {
    "8-bit": {},
    "16-bit activations": {"activation_bits": 16},
    "11-bit input, 24-bit sums": {"activation_bits": 11, "accumulator_bits": 24},
    "16-bit sums": {"accumulator_bits": 16},
}
WIDTH_HEADS = ("small/prototype", "small/box32", "small/aquarium_box32")
PEERS = {"ORT static": "ORT static", "ORT dynamic": "ORT dynamic", "OpenVINO int8": "NNCF"}
ERROR_IMAGES, BEST_SCORES = 16, 100


def squared_errors(found, wanted):
    """Of one image: class logits, box logs, and the class logits of the float head's best scores."""
    classes, boxes, centerness = wanted
    best = np.argsort((np.logaddexp(0, -classes) + np.logaddexp(0, -centerness[:, None])).ravel())[:BEST_SCORES]
    errors = found[0] - classes, found[1] - boxes, (found[0] - classes).ravel()[best]
    return [np.mean(each**2, dtype=float) for each in errors]


def score(arguments, name, run, exact, program):
    dataset, decoder = read_dataset(common.annotations(arguments, name, "val")), program.decoder()
    images, detections, squares = common.features(arguments, name, "val"), [], []
    for index, sample in enumerate(dataset.samples):
        image = np.asarray(images[index : index + 1], np.float32)
        found = [np.array(output[0]) for output in run(image)]
        detections.append(decoder(*found, *sample.size))
        if index >= len(images) - ERROR_IMAGES:
            squares.append(squared_errors(found, [output[0] for output in exact(image)]))
    matches = match(dataset.samples, dataset.category_ids(program.class_count), detections)
    return {"mAP": coco_figures(matches)["AP"], "errors": np.sqrt(np.mean(squares, axis=0)).tolist()}


def measure(arguments, name, forms, rivals):
    """The peers' results are kept in the cache, and ours are always measured."""
    path, calibration = common.checkpoint(arguments, name), common.features(arguments, name, "calib")
    exact, results = peers.start("torch", path, calibration, None), {}
    for form, options in forms.items():
        with tempfile.TemporaryDirectory() as scratch:
            program = common.compile_head(arguments, name, "onnx-int8", scratch, **options).program
            results[form] = score(arguments, name, hcompile.load(scratch, threads=1), exact, program)
        widest = max(proven.reach for proven in prove(program.graph))
        results[form] |= {"bytes": weight_bytes(program.graph), "bits": widest.bit_length() + 1}
    folder = arguments.cache / name / str(calibration.shape[2])
    folder.mkdir(parents=True, exist_ok=True)
    for peer in ("torch", *rivals):
        if not (kept := folder / f"{peer}.json").exists():
            run = peers.start(peer, path, calibration, folder)
            kept.write_text(json.dumps(score(arguments, name, run, exact, program)))
        results[peer] = json.loads(kept.read_text())
    return results


def pooled(results, form):
    return f"{sum(x[form]['mAP'] for x in results.values()) / sum(x['torch']['mAP'] for x in results.values()):.1%}"


def publish_defaults(arguments, results):
    rows = [["head", "form", "widest value, bits", "mAP", "class error", "box error", "class error at detections"]]
    for name, forms in results.items():
        rows.append([f"`{name}`", "float", "", f"{100 * forms['torch']['mAP']:.2f}", "", "", ""])
        for form in (*DEFAULTS, "ORT static"):
            each = forms[form]
            errors = (f"{error:.3f}" for error in each["errors"])
            rows.append(
                ["", form.replace("8-bit", "calibrated"), each.get("bits", ""), f"{100 * each['mAP']:.2f}", *errors]
            )
    kept = ", ".join(f"{pooled(results, x)} {x.replace('8-bit', 'calibrated')}" for x in (*DEFAULTS, "ORT static"))
    note = f"Of the float heads' mAP, pooled over all of them: {kept}. {common.hardware()}."
    common.publish(arguments, "results/accuracy.md", "defaults", rows, note)


def publish_widths(arguments, results):
    rows = [["form", *(f"`{name}`" for name in results), "mAP kept, pooled"]]
    for form in (*WIDTHS, *PEERS):
        cells = (
            f"{x['errors'][0]:.3f}, {100 * x['mAP']:.2f}" + (f", {x['bytes']:,} B" if form in WIDTHS else "")
            for x in (forms[form] for forms in results.values())
        )
        rows.append([PEERS.get(form, form), *cells, pooled(results, form)])
    common.publish(arguments, "results/accuracy.md", "widths", rows)


def main():
    parser = common.make_parser(__doc__)
    parser.add_argument("--cache", type=Path, required=True, help="keeps the peers' models and their results")
    parser.add_argument("--widths", action="store_true", help="make the table of other widths instead")
    parser.add_argument("--heads", nargs="+", choices=common.HEADS, metavar="SIZE/NAME")
    arguments = parser.parse_args()
    heads, forms, rivals = (
        (WIDTH_HEADS, WIDTHS, PEERS) if arguments.widths else (common.HEADS, DEFAULTS, ["ORT static"])
    )
    results = {name: measure(arguments, name, forms, rivals) for name in arguments.heads or heads}
    (publish_widths if arguments.widths else publish_defaults)(arguments, results)


if __name__ == "__main__":
    main()
