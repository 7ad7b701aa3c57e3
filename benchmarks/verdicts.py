"""How often `verify` fails a good head, and how often one that has lost mAP, with its defaults.

Each variant of a head is measured once on every image. Its true loss is its change in mAP over all of them, averaged
over calibration subsets. A trial draws some of those images, and judges them by `verify`'s rules.
"""

import pickle
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import common
import numpy as np
import torch

import hcompile
from hcompile.compiler.frontend.head import read_head
from hcompile.data.labels import read_dataset
from hcompile.verify import scoring, verdict
from hcompile.verify.comparison import FLOAT, agreement, observe
from hcompile.verify.matching import match

PAGE = "results/parity.md"
IMAGES, FEW_IMAGES, SUBSET = 300, 30, 32
MAX_DROP, REAL_LOSS = 0.01, 0.05
TUNED_ON = ("small/prototype", "small/linear", "small/box32")
# Settings, and how many calibration subsets. Those after the fourth need the train images to show their loss.
COMPILED = {
    "8 bits": ({}, 3),
    "8 bits, no calibration": ({"calib": None}, 1),
    "4-bit weights": ({"weight_bits": 4}, 3),
    "3-bit weights, not tuned": ({"weight_bits": 3, "fine_tune": 0}, 1),
    "6-bit weights": ({"weight_bits": 6}, 1),
    "5-bit weights": ({"weight_bits": 5}, 2),
    "4-bit weights, nearest": ({"weight_bits": 4, "rounding": "nearest"}, 1),
    "6-bit activations": ({"activation_bits": 6}, 2),
    "5-bit activations": ({"activation_bits": 5}, 1),
    "16-bit accumulators": ({"accumulator_bits": 16}, 1),
}
DEFAULTS = list(COMPILED)[:2]


def noise(like, size):
    return size * np.random.default_rng(like.view(np.uint32).flat[0]).standard_normal(like.shape, np.float32)


def silence_classes(classes, boxes, centerness):
    """Every tenth class stays below a score of 0.05, and its background is untouched."""
    return np.where(np.arange(classes.shape[1]) % 10, classes, classes.clip(max=-3)), boxes, centerness


def blur_detected_boxes(classes, boxes, centerness):
    return classes, boxes + noise(boxes, 0.12) * (classes.max(axis=1, keepdims=True) > -1.5), centerness


# Damage to one image's float outputs. Most of it is too small, over the background, for a mean error to show.
PLANTED = {
    "planted: boxes 4% larger": lambda classes, boxes, centerness: (classes, boxes + 0.04, centerness),
    "planted: class logits clipped at -0.7": lambda classes, *rest: (classes.clip(max=-0.7), *rest),
    "planted: noise on detected boxes": blur_detected_boxes,
    "planted: every tenth class silent": silence_classes,
    "planted: one image in twelve silent": lambda classes, *rest: (
        classes.clip(max=-3) if classes.view(np.uint32).flat[0] % 12 == 0 else classes,
        *rest,
    ),
    "planted: noise of 0.4 on centerness": lambda *outputs: (*outputs[:2], outputs[2] + noise(outputs[2], 0.4)),
}


class Result(NamedTuple):
    """Of one variant and calibration subset. The rates are of failing trials."""

    loss: float
    estimate: float
    unlabelled: float
    labelled: float
    few: float  # with labels, on FEW_IMAGES
    settled: list  # for the default head: whether the advised count of images sufficed, by trial


def images_of(arguments, head):
    """Samples with their features: val, and for the small COCO heads every train image that does not calibrate."""
    sets = {x: read_dataset(common.annotations(arguments, head, x)) for x in ("val", "train", "calib")}
    images = list(zip(sets["val"].samples, common.features(arguments, head, "val"), strict=True))
    if head.startswith("small/") and head in common.COCO_HEADS:
        used = {sample.name for sample in sets["calib"].samples}
        train = zip(sets["train"].samples, common.features(arguments, head, "train"), strict=True)
        images += [(sample, features) for sample, features in train if sample.name not in used]
    return sets["val"], images


def measure(arguments, head, images, wanted):
    """Observations of the float head and of each wanted (variant, subset), and the last program compiled."""
    path, calib = common.checkpoint(arguments, head), common.features(arguments, head, "calib")
    usual = {"activation": "gelu", "grid": calib.shape[2:]}
    with ExitStack() as stack:
        folder, seen = stack.enter_context(tempfile.TemporaryDirectory()), {}
        runners = {FLOAT: read_head(path, usual).on_grid(None)[0]}
        for number, (name, subset) in enumerate([key for key in wanted if key[0] in COMPILED] or [("8 bits", 0)]):
            chosen = {"calib": calib[np.sort(np.random.default_rng(subset).permutation(len(calib))[:SUBSET])]}
            settings = usual | chosen | COMPILED[name][0]
            try:
                artifact = hcompile.compile_head(path, "onnx-int8", Path(folder, str(number)), **settings)
            except hcompile.InputError as refusal:
                print(f"{head}, {name}: {refusal}")
                continue
            runners[name, subset] = stack.enter_context(hcompile.load(artifact.folder, threads=torch.get_num_threads()))
        program = artifact.program
        decoder, band_sizes = program.decoder(), [rows * columns for _, rows, columns in program.manifest.bands]
        for sample, image in images:
            batch = torch.tensor(image[None]).float().numpy()
            outputs = {key: tuple(each[0] for each in run(batch)) for key, run in runners.items()}
            outputs |= {key: PLANTED[key[0]](*outputs[FLOAT]) for key in wanted if key[0] in PLANTED}
            for key, observation in observe(outputs, sample.size, decoder, band_sizes).items():
                seen.setdefault(key, []).append(observation)
    return seen, program, band_sizes


class Trials:
    """Draws of images, with replacement, on which every variant of one head is judged."""

    def __init__(self, samples, category_ids, reference, band_sizes, count):
        self.samples, self.ids, self.reference, self.band_sizes = samples, category_ids, reference, band_sizes
        self.random = np.random.default_rng(0)
        sizes = min(IMAGES, len(samples)), FEW_IMAGES
        self.draws = {size: self.random.integers(0, len(samples), (count, size)) for size in sizes}
        self.spreads = {size: [self.agreement(reference, draw) for draw in own] for size, own in self.draws.items()}
        weights = [np.bincount(draw, minlength=len(samples)) for own in self.draws.values() for draw in own]
        self.weights = np.array([np.ones(len(samples)), *weights])
        self.float_maps = maps(self.match(reference), self.weights)

    def agreement(self, own, draw, widening=1):
        return agreement([own[k] for k in draw], self.band_sizes, widening)

    def match(self, own, draw=None):
        draw = range(len(own)) if draw is None else draw
        return match([self.samples[k] for k in draw], self.ids, [own[k].detections for k in draw])

    def interval(self, own, draw):
        reference = self.match(self.reference, draw)
        return scoring.paired_interval(*map(scoring.resampled_maps, (reference, self.match(own, draw))), reference)

    def judge(self, own, advise):
        changes = maps(self.match(own), self.weights) / self.float_maps - 1
        rates = []
        for (size, draws), drawn in zip(self.draws.items(), np.split(changes[1:], 2), strict=True):
            failed = np.zeros(len(draws), bool)
            for k, (draw, spread) in enumerate(zip(draws, self.spreads[size], strict=True)):
                found = self.agreement(own, draw, verdict.widening(spread.class_logit_error))
                failed[k] = not all(limit.met for limit in verdict.agreement_limits(found, spread, MAX_DROP))
            rates.append(failed.mean())
            # An interval fails at 3.29 of its deviations. Those within one of the trials' own are not computed.
            for k in np.flatnonzero(~failed & (drawn + drawn.std() < -MAX_DROP)):
                failed[k] = self.interval(own, draws[k]).high < -MAX_DROP
            rates.append(failed.mean())
        settled = [self.follow_advice(own, draw) for draws in self.draws.values() for draw in draws[:advise]]
        estimate = self.agreement(own, range(len(own))).estimated_drop
        return Result(-changes[0], estimate, rates[0], rates[1], rates[3], settled)

    def follow_advice(self, own, draw):
        """The size of the draw, both counts that `unproven` gives for it, and whether that many images settle it.

        With no real drop, they come from all images, and a coin gives each image's two results to the two heads.
        With the change as measured, they come from the draw itself.
        """
        reference, found = self.match(self.reference, draw), self.agreement(own, draw)
        class_ap = scoring.class_precisions(reference).mean(axis=1)
        either, no_drop = scoring.images_needed(self.interval(own, draw), found, reference, class_ap, MAX_DROP)
        again = self.interval_on(either, reference, self.match(own, draw))
        results = [each.detections for each in (*self.reference, *own)]
        halves = (match(self.samples * 2, self.ids, x) for x in (results, results[len(own) :] + results[: len(own)]))
        passes = self.interval_on(no_drop, *halves).low >= -MAX_DROP
        return len(draw), either, no_drop, not again.low < -MAX_DROP <= again.high, passes

    def interval_on(self, count, reference, own):
        """On `count` images drawn from these. Each is given by a weight, since the copies would not fit in memory."""
        count, images = int(min(count, 1e6)), reference.labels.shape[2]
        weights = self.random.multinomial(count, np.full(images, 1 / images))
        weights = np.vstack([weights, self.random.multinomial(count, weights / count, 200)])
        hits = weights[0, reference.image] @ reference.hit[:, 0, 0]
        drawn = SimpleNamespace(labels=np.empty((0, 0, count)), hits=hits)
        return scoring.paired_interval(maps(reference, weights), maps(own, weights), drawn)


def maps(matches, weights):
    return np.nanmean(scoring.average_precisions(matches, weights), axis=(1, 2))


def results_of(arguments, head):
    """By variant, a result for each calibration subset. Delete a variant's files in the cache to measure it again."""
    dataset, images = images_of(arguments, head)
    counts = {name: count for name, (_, count) in COMPILED.items()} | dict.fromkeys(PLANTED, 1)
    names = [name for name in list(counts)[: None if len(images) > IMAGES else 4] if name not in arguments.skip]
    stem = head.replace("/", "_")
    files = {(name, k): arguments.cache / f"{stem} {name} {k}.pickle" for name in names for k in range(counts[name])}
    if missing := [key for key, file in files.items() if not file.exists()]:
        seen, program, band_sizes = measure(arguments, head, images, missing)
        samples = [replace(sample, id=k) for k, (sample, _) in enumerate(images)]
        trials = Trials(samples, dataset.classes_for(program)[0], seen[FLOAT], band_sizes, arguments.trials)
        for key in missing:
            result = trials.judge(seen[key], advise=3 * (key == ("8 bits", 0))) if key in seen else None
            files[key].write_bytes(pickle.dumps(result and tuple(result)))
    results = {}
    for (name, _), file in files.items():
        if stored := pickle.loads(file.read_bytes()):
            results.setdefault(name, []).append(Result(*stored))
    return results


def publish(arguments, results):
    cases = [(head, name, own) for head in results for name, own in results[head].items()]
    publish_table = partial(common.publish, arguments, PAGE)

    def mean(own, field):
        return np.mean([getattr(each, field) for each in own])

    def rates(chosen, worst):
        by_head = np.array([[mean(own, field) for field in ("unlabelled", "labelled", "few")] for *_, own in chosen])
        return [f"{x:.1%} ({y:.1%})" for x, y in zip(by_head.mean(axis=0), worst(by_head, axis=0), strict=True)]

    columns = [f"{IMAGES} images, no labels", f"{IMAGES} images, labels", f"{FEW_IMAGES} images, labels"]
    lossy = [case for case in cases if case[1] not in DEFAULTS and mean(case[2], "loss") >= REAL_LOSS]
    groups = {name: ([case for case in cases if case[1] == name], np.max) for name in DEFAULTS}
    groups["narrow, and lose 5% or more"] = [case for case in lossy if case[1] in COMPILED], np.min
    groups["damaged, and lose 5% or more"] = [case for case in lossy if case[1] in PLANTED], np.min
    rows = [["heads", "count", *columns]]
    for title, (group, worst) in groups.items():
        for part, tuned in (("tuning", True), ("held out", False)):
            if chosen := [case for case in group if (case[0] in TUNED_ON) == tuned]:
                rows.append([title, f"{len(chosen)} {part}", *rates(chosen, worst)])
    note = f"The share of {arguments.trials} trials a head and subset that fail, with the worst head's in brackets"
    publish_table("verdicts", rows, f"{note}; {common.hardware()}.")

    rows = [["variant", "heads", "true loss", "its range", "estimated drop", "fails without labels"]]
    for name in (*COMPILED, *PLANTED):
        if chosen := [own for _, variant, own in cases if variant == name]:
            loss, estimate, failing = ([mean(own, x) for own in chosen] for x in ("loss", "estimate", "unlabelled"))
            figures = [f"{np.mean(loss):.1%}", f"{min(loss):.1%} to {max(loss):.1%}", f"{np.mean(estimate):.1%}"]
            rows.append([name, len(chosen), *figures, f"{np.mean(failing):.0%}"])
    publish_table("estimates", rows, "Means over the heads.")

    rows = [["images at hand", "trials", "median count", "settled", "median count with no real drop", "passed"]]
    advice = np.array([trial for *_, own in cases for each in own for trial in each.settled]).reshape(-1, 5)
    for size in np.unique(advice[:, 0]):
        _, either, no_drop, settled, passed = advice[advice[:, 0] == size].T
        figures = [f"{np.median(either):,.0f}", f"{settled.mean():.0%}", f"{np.median(no_drop):,.0f}"]
        rows.append([int(size), len(either), *figures, f"{passed.mean():.0%}"])
    publish_table("counts", rows)


def main():
    parser = common.make_parser(__doc__)
    parser.add_argument("--cache", type=Path, required=True, help="a folder for each variant's result")
    parser.add_argument("--heads", nargs="+", default=common.HEADS, choices=common.HEADS, metavar="HEAD")
    parser.add_argument("--skip", nargs="+", default=[], choices=[*COMPILED, *PLANTED], metavar="VARIANT")
    parser.add_argument("--trials", type=int, default=100, help="for each head, subset and number of images")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    results = {}
    for head in arguments.heads:
        results[head] = results_of(arguments, head)
        for name, own in results[head].items():
            print(head, name, *(np.round(each[:5], 3) for each in own), flush=True)
    publish(arguments, results)


if __name__ == "__main__":
    main()
