"""F1 of person-against-background threshold units on K channels, on the COCO validation images."""

import tempfile
from pathlib import Path

import common
from training_data import PAGE, compiled, labelled, start, timed

from hcompile.settings import Given
from hcompile.train import circuits
from hcompile.train.examples import make_decoder, open_training_set
from hcompile.train.recipe import SEED
from hcompile.train.saving import save_head

PERSON = 1
COUNTS = (10, 20, 50, 100)


def main(arguments, path):
    (seen, settings), (unseen, _) = (
        open_training_set(*labelled(arguments, split).values(), Given({}), None, lambda _: [PERSON])
        for split in ("train", "val")
    )
    decoder = make_decoder(settings, 1)
    moments = circuits.ClassMoments(seen, decoder, progress=False)
    rows = [
        ["K", "gates, at 85 a channel", "greedy F1", "evolved F1", "evolved and compiled F1", "CPU seconds to evolve"]
    ]
    for count in COUNTS:
        with timed() as clock:
            evolved = moments.circuit(circuits.choose_by_evolution(moments, count, SEED))
        greedy = moments.circuit(circuits.choose_greedily(moments, count, SEED))
        save_head(path, evolved, seen, settings, {})
        with compiled(arguments, path) as integer:
            scores = [f"{circuits.score_unit(unit, unseen, decoder).f1:.3f}" for unit in (greedy, evolved, integer)]
        rows.append([count, f"{circuits.GATES_A_CHANNEL * count:,}", *scores, clock.seconds])
    common.publish(arguments, PAGE, "circuits", rows, common.on_one_thread())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(start(__doc__), Path(folder, "unit.pt"))
