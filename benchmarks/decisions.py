"""The decision circuit's size, and its agreement with the float head at each input width."""

import tempfile

import common
import numpy as np
import peers

import hcompile
from hcompile.compiler.ir.circuit import measure_circuit

HEADS = ("small/prototype", "small/cofiber_linear", "small/box32")
WIDTHS = {"default widths": None, "`--activation-bits 11`": 11}
THRESHOLD = 0.3


def float_decisions(head, images):
    """For each form and image, the flat positions that fire."""
    fired = {"logit": [], "score": []}
    for image in images:
        classes, _, centerness = (1 / (1 + np.exp(-np.asarray(x[0]))) for x in head(image[None].astype(np.float32)))
        fired["logit"].append(np.flatnonzero(classes >= THRESHOLD))
        fired["score"].append(np.flatnonzero(classes * centerness[:, None] >= THRESHOLD))
    return fired, classes.size * len(images)


def main():
    arguments = common.make_parser(__doc__).parse_args()
    rows = [["head", "form", "depth", "gates", "fan-in", "float positives", *WIDTHS]]
    for name in HEADS:
        path, images = common.checkpoint(arguments, name), common.features(arguments, name, "val")
        calibration = common.features(arguments, name, "calib")
        fired, decisions = float_decisions(peers.start("torch", path, calibration, None), images)
        for form, wanted in fired.items():
            cells, circuits, positives = [], [], sum(map(len, wanted))
            for bits in WIDTHS.values():
                with tempfile.TemporaryDirectory() as folder:
                    options = {"decisions": form, "activation_bits": bits}
                    graph = common.compile_head(arguments, name, "onnx-int8", folder, **options).program.graph
                    head = hcompile.load(folder, threads=1)
                found = [np.flatnonzero(head(image[None])[0]) for image in images]
                both = sum(len(np.intersect1d(a, b)) for a, b in zip(found, wanted, strict=True))
                either = positives + sum(map(len, found)) - both
                cells.append(f"{1 - (either - both) / decisions:.4%}, {both / either:.1%}")
                circuits.append(measure_circuit(graph))
            rows.append([f"`{name}`", form, *(f"{size:,}" for size in (*circuits[0], positives)), *cells])
    common.publish(arguments, "results/hardware.md", "decisions", rows)


if __name__ == "__main__":
    main()
