"""Every built-in head, trained briefly and alike on COCO and on the aquarium set, compiled and ranked."""

import tempfile

import common
from training_data import AQUARIUM, COCO, PAGE, labelled, start

import hcompile

SETS = {"COCO": COCO, "aquarium": AQUARIUM}
IMAGES, STEPS = 300, 300

if __name__ == "__main__":
    arguments = start(__doc__)
    data = {
        prefix + name: [labelled(arguments, split, head)[name] for head in SETS.values()]
        for prefix, split in (("", "train"), ("val_", "val"))
        for name in ("annotations", "features")
    }
    with tempfile.TemporaryDirectory() as folder:
        ranking = hcompile.run_arena(None, folder, **data, limit=IMAGES, steps=STEPS, progress=True)
    names = dict(zip(map(str, data["annotations"]), SETS, strict=True))
    rows = [[names.get(cell, cell) for cell in row] for row in ranking.table()]
    common.publish(arguments, PAGE, "arena", rows, f"{STEPS} steps each, on {IMAGES} training images of each set.")
