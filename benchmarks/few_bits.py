"""How much of the float heads' mAP is kept with 4-bit and ternary weights."""

import json
import tempfile
import time
from pathlib import Path

import common
import numpy as np
import peers
import torch

import hcompile
from hcompile.compiler.ir.storage import stored_weights, weight_bytes
from hcompile.data.labels import read_dataset
from hcompile.verify.matching import match
from hcompile.verify.scoring import resampled_maps

SMALL = [name for name in common.COCO_HEADS if name.startswith("small")]
# The heads, the most calibration images, and the settings.
FORMS = {
    "ternary": (common.HEADS, 400, {"weight_bits": 2}),
    "4-bit": (common.HEADS, 400, {"weight_bits": 4}),
    "ternary, 48 images": (SMALL, 48, {"weight_bits": 2}),
    "4-bit, 48 images": (SMALL, 48, {"weight_bits": 4}),
    "strictly ternary, 48 images": (SMALL, 48, {"weight_bits": 2, "extra_bits": 0}),
    "strictly 4-bit, 48 images": (SMALL, 48, {"weight_bits": 4, "extra_bits": 0}),
}
RESAMPLINGS = 200


def calibration(arguments, name, most):
    has_more = most > 48 and common.features_path(arguments, name, "train").exists()
    return common.features(arguments, name, "train" if has_more else "calib")[:most]


def maps(arguments, name, run, program):
    """On the validation images, and on resamplings of them that are the same for every head."""
    dataset, decoder = read_dataset(common.annotations(arguments, name, "val")), program.decoder()
    detections = [
        decoder(*(np.array(x[0]) for x in run(image[None].astype(np.float32))), *sample.size)
        for image, sample in zip(common.features(arguments, name, "val"), dataset.samples, strict=True)
    ]
    matches = match(dataset.samples, dataset.category_ids(program.class_count), detections)
    return resampled_maps(matches, RESAMPLINGS).tolist()


def measure(arguments, name, form, results):
    """Adds to `results`, which are by head and form."""
    (_, most, settings), path, own = FORMS[form], common.checkpoint(arguments, name), results.setdefault(name, {})
    images, start = calibration(arguments, name, most), time.process_time()
    with tempfile.TemporaryDirectory() as scratch:
        program = common.compile_head(arguments, name, "onnx-int8", scratch, calib=images, **settings).program
        seconds, weights = time.process_time() - start, sum(each.size for each in stored_weights(program.graph))
        found = maps(arguments, name, hcompile.load(scratch, threads=1), program)
    if "float" not in own:
        own["float"] = {"maps": maps(arguments, name, peers.start("torch", path, images, None), program)}
    bits = 8 * weight_bytes(program.graph) / weights
    own[form] = {"maps": found, "images": len(images), "bits": bits, "seconds": seconds}


def pooled(results, form):
    ours, floats = (np.sum([each[x]["maps"] for each in results], axis=0) for x in (form, "float"))
    shares = ours / floats
    reach = 1.96 * shares[1:].std()
    return f"{shares[0]:.1%} ± {100 * reach:.1f}"


def publish(arguments, results):
    rows = [["form", "heads", "mAP kept, pooled (95% interval)", "most bits a weight", "median CPU seconds"]]
    for form in arguments.forms:
        heads = [results[name] for name in FORMS[form][0]]
        bits, seconds = ([each[form][key] for each in heads] for key in ("bits", "seconds"))
        rows.append([form, len(heads), pooled(heads, form), f"{max(bits):.2f}", f"{np.median(seconds):.0f}"])
    common.publish(arguments, "results/few-bits.md", "pooled", rows, common.on_one_thread())
    rows = [["head", "calibration images", "float", *arguments.forms]]
    for name, own in results.items():
        cells = (f"{100 * own[form]['maps'][0]:.2f}" if form in own else "" for form in ("float", *arguments.forms))
        rows.append([f"`{name}`", max(each.get("images", 0) for each in own.values()), *cells])
    common.publish(arguments, "results/few-bits.md", "heads", rows)


def main():
    parser = common.make_parser(__doc__)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--resume", type=Path, help="a JSON file that keeps the results so far")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    results = json.loads(arguments.resume.read_text()) if arguments.resume and arguments.resume.exists() else {}
    for form in arguments.forms:
        for name in (name for name in FORMS[form][0] if form not in results.get(name, {})):
            measure(arguments, name, form, results)
            if arguments.resume:
                arguments.resume.write_text(json.dumps(results))
    publish(arguments, results)


if __name__ == "__main__":
    main()
