"""How often `verify` fails a good head, and how often a damaged one, with its defaults.

Each head is measured once on each val image. A trial draws a subset of them and judges its observations.
"""

import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import common
import numpy as np
import torch

import hcompile
from hcompile.compiler.frontend.head import read_head
from hcompile.data.labels import read_dataset
from hcompile.verify import scoring, verdict
from hcompile.verify.comparison import FLOAT, agreement, observe
from hcompile.verify.matching import Matches, match

SIZES = (50, 100, 200, 300)
MAX_DROP = 0.01
TUNED_ON = tuple(head for head in common.COCO_HEADS if head.startswith("small/"))
GOOD = "good: 8 bits, calibrated"
EQUAL = "good: float and 8 bits, exchanged at random"
COMPILED = {
    GOOD: {},
    "good: 8 bits, no calibration": {"calib": None},
    "2-bit weights": {"weight_bits": 2, "fine_tune": 0},
}


def damaged(outputs, band_sizes, class_bias):
    """One image's outputs as a faulty compiler would give them."""
    classes, boxes, centerness = outputs
    dropped, swapped = classes.copy(), classes.copy()
    dropped[-band_sizes[-1] :] = class_bias
    swapped[:, [-1, -2]] = classes[:, [-2, -1]]
    shifted = np.log(np.maximum(np.exp(boxes) + np.float32([-8, 0, 8, 0]), 1))
    return {
        "the last band dropped": (dropped, boxes, centerness),
        "the last two classes swapped": (swapped, boxes, centerness),
        "class biases 10% too large": (classes + 0.1 * class_bias, boxes, centerness),
        "boxes shifted by half a cell": (classes, shifted, centerness),
    }


def measure(arguments, head, compiled):
    """Observations by variant, the band sizes, and the labels."""
    path, features = common.checkpoint(arguments, head), common.features(arguments, head, "val")
    dataset = read_dataset(common.annotations(arguments, head, "val"))
    usual = {"activation": "gelu", "grid": features.shape[2:]}
    float_head = read_head(path, usual).on_grid(None)[0]
    class_bias = torch.load(path)["cls_bias"].numpy()
    usual["calib"] = common.features(arguments, head, "calib")
    with ExitStack() as stack:
        folder, runners, seen = stack.enter_context(tempfile.TemporaryDirectory()), {FLOAT: float_head}, {}
        for number, (name, settings) in enumerate(compiled.items()):
            artifact = hcompile.compile_head(path, "onnx-int8", Path(folder, str(number)), **usual | settings)
            runners[name] = stack.enter_context(hcompile.load(artifact.folder, threads=torch.get_num_threads()))
        program = artifact.program
        decoder, band_sizes = program.decoder(), [rows * columns for _, rows, columns in program.manifest.bands]
        for sample, image in zip(dataset.samples, features, strict=True):
            batch = torch.tensor(image[None]).float().numpy()
            outputs = {name: tuple(each[0] for each in run(batch)) for name, run in runners.items()}
            outputs |= damaged(outputs[GOOD], band_sizes, class_bias)
            for name, observation in observe(outputs, sample.size, decoder, band_sizes).items():
                seen.setdefault(name, []).append(observation)
    return seen, band_sizes, (dataset.samples, dataset.classes_for(program)[0])


def subset(matches, draw):
    """What `match` would give for the images at the sorted positions `draw`."""
    rows = np.isin(matches.image, draw)
    rest = (matches.class_index, matches.score, matches.rank, matches.hit, matches.ignored)
    return Matches(
        np.searchsorted(draw, matches.image[rows]), *(each[rows] for each in rest), matches.labels[:, :, draw]
    )


def fails_on_map(matches, reference_draws, own_draws):
    def maps(draws):
        weights = np.array([np.bincount(draw, minlength=matches.labels.shape[2]) for draw in draws])
        return np.nanmean(scoring.average_precisions(matches, weights), axis=(1, 2))

    def fails(reference, own):
        # Most trials are far from failing, which a few resamplings show with a wide margin.
        before, after = (scoring.resampled_maps(each, 100) for each in (reference, own))
        changes = after / before - 1
        if changes[0] + 0.65 * scoring.DEVIATIONS_ABOVE * changes[1:].std() > -MAX_DROP:
            return False
        interval = scoring.paired_interval(scoring.resampled_maps(reference), scoring.resampled_maps(own), reference)
        return verdict.map_check("", interval, own.labels.shape[2], MAX_DROP).verdict == "fail"

    # An interval reaches at least 1 / images above the change itself.
    failed = maps(own_draws) < maps(reference_draws) * (1 - MAX_DROP - 1 / own_draws.shape[1])
    for k in np.flatnonzero(failed):
        failed[k] = fails(subset(matches, reference_draws[k]), subset(matches, own_draws[k]))
    return failed


def failure_rates(seen, band_sizes, labels, trials):
    """By variant, for each of SIZES."""

    @cache
    def paired_matches(name):
        """Image k is at 2k with the float head's detections, and at 2k + 1 with the variant's."""
        detections = [each.detections for pair in zip(seen[FLOAT], seen[name], strict=True) for each in pair]
        return match([sample for sample in labels[0] for _ in range(2)], labels[1], detections)

    random, rates = np.random.default_rng(0), {name: [] for name in (EQUAL, *seen) if name != FLOAT}
    for size in SIZES:
        draws = np.sort([random.permutation(len(seen[FLOAT]))[:size] for _ in range(trials)])
        coins = random.integers(0, 2, draws.shape)
        rates[EQUAL].append(fails_on_map(paired_matches(GOOD), 2 * draws + coins, 2 * draws + 1 - coins).mean())
        draws = np.unique(draws, axis=0)
        found = {name: [agreement([own[k] for k in draw], band_sizes) for draw in draws] for name, own in seen.items()}
        for name in (name for name in seen if name != FLOAT):
            limits = [verdict.agreement_limits(*pair, MAX_DROP) for pair in zip(found[name], found[FLOAT], strict=True)]
            failed = np.array([verdict.agreement_check(name, each).verdict == "fail" for each in limits])
            if not failed.all():
                failed[~failed] = fails_on_map(paired_matches(name), 2 * draws[~failed], 2 * draws[~failed] + 1)
            rates[name].append(failed.mean())
    return rates


def publish(arguments, rates):
    rows = [["head", "heads", *(f"{size} images" for size in SIZES), "worst head, all sizes"]]
    for name in rates[arguments.heads[0]]:
        for title, tuned in (("tuning", True), ("held out", False)):
            if own := [rates[head][name] for head in rates if (head in TUNED_ON) == tuned]:
                worst = (max if name.startswith("good") else min)(np.mean(own, axis=1))
                rows.append([name, f"{len(own)} {title}", *(f"{rate:.1%}" for rate in (*np.mean(own, axis=0), worst))])
    note = f"The share of trials that fail, with {arguments.trials} trials for each head and each number of images."
    common.publish(arguments, "parity.md", "verdicts", rows, note)


def main():
    parser = common.make_parser(__doc__)
    parser.add_argument("--heads", nargs="+", default=common.HEADS, choices=common.HEADS, metavar="HEAD")
    parser.add_argument("--trials", type=int, default=100, help="for each head and each number of images")
    arguments = parser.parse_args()
    rates = {}
    for head in arguments.heads:
        rates[head] = failure_rates(*measure(arguments, head, COMPILED), arguments.trials)
        print(head, {name: np.round(own, 3).tolist() for name, own in rates[head].items()}, flush=True)
    publish(arguments, rates)


if __name__ == "__main__":
    main()
