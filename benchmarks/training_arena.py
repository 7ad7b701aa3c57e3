"""Every built-in head, trained briefly and alike on COCO and on the aquarium set, compiled and ranked."""

from pathlib import Path

import common
import torch
from training_data import SETS, cached

import hcompile
from hcompile.files import read_versioned
from hcompile.heads.models import LAYOUTS, module_of
from hcompile.train.ranking import FORMAT_VERSION, Ranking

GRID, STEPS, IMAGES = 16, 500, {"train": 300, "val": 100}


def ranking_of(arguments, head):
    """Only a head that needs several blocks gets them: a small head would read all four, and have an advantage."""
    folder, blocks = arguments.cache / head, "2,5,8,last" if len(module_of(LAYOUTS[head]).BLOCKS) > 1 else "last"
    if not folder.exists():
        data = {}
        for prefix, split in (("", "train"), ("val_", "val")):
            options = {"grid": GRID, "blocks": blocks, "limit": IMAGES[split]}
            sets = [cached(arguments, f"arena {blocks}", name, split, **options) for name in SETS]
            data |= {prefix + name: [each[name] for each in sets] for name in ("annotations", "features")}
        hcompile.run_arena([head], folder, **data, steps=STEPS, batch=1, progress=True)
    return read_versioned(folder / "arena.json", Ranking, FORMAT_VERSION)


def main():
    parser = common.make_parser(__doc__)
    parser.add_argument("--cache", type=Path, required=True, help="keeps each head's arena, so that a run can resume")
    parser.add_argument("--heads", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    rankings = [ranking_of(arguments, head) for head in arguments.heads]
    for ranking in rankings:
        for entry, name in zip(ranking.entries, SETS, strict=True):
            entry.head, entry.set = f"`{entry.head}`", name
    whole = Ranking(recipe=rankings[0].recipe, entries=[entry for each in rankings for entry in each.entries])
    common.publish(arguments, "results/arena.md", "arena", whole.table())


if __name__ == "__main__":
    main()
