"""mAP and processor time of the quickest heads to make, and of quantization-aware training, on COCO."""

import tempfile
from pathlib import Path

import common
from training_data import COCO, PAGE, compiled, float_matches, labelled, start, timed, validation

import hcompile
from hcompile.compiler.ir.storage import weight_bytes
from hcompile.train.evaluation import evaluate, mean_precision
from hcompile.verify.scoring import class_precisions, paired_interval, resampled_maps
from hcompile.verify.tables import percentage

RUNS = {
    "train --recipe sampled": (hcompile.train_head, {"recipe": "sampled"}),
    "fit": (hcompile.fit_head, {}),
    "fit --neighbours mean": (hcompile.fit_head, {"neighbours": "mean"}),
    "fit --neighbours mean,differences": (hcompile.fit_head, {"neighbours": "mean,differences"}),
    "fit --products 30": (hcompile.fit_head, {"products": 30}),
    "fit --neighbours differences --products 30": (hcompile.fit_head, {"neighbours": "differences", "products": 30}),
    "fit --fourier 256": (hcompile.fit_head, {"fourier": 256}),
    "fit --projections 200": (hcompile.fit_head, {"projections": 200}),
    "fit --head linear": (hcompile.fit_head, {"head": "linear"}),
}


def figures(matches):
    at_half = class_precisions(matches)[:, 0]
    return [percentage(mean_precision(matches)), percentage(at_half[at_half >= 0].mean())]


def accuracy(arguments, examples, folder):
    sample = common.checkpoint(arguments, COCO)
    before = float_matches(sample, examples, activation="gelu")
    draws = resampled_maps(before)
    columns = ["made by", "parameters", "CPU seconds", "float mAP %", "AP50 %", "against the sample (99% interval)"]
    rows = [[*columns, "integer mAP %", "weight bytes"]]
    rows.append(["the sample `box32`", "45,944", "", *figures(before), "", "", ""])
    for number, (name, (make, options)) in enumerate(RUNS.items()):
        with timed() as clock:
            made = make(output=folder / f"{number}.pt", **labelled(arguments, "train"), **options)
        matches = float_matches(made.path, examples)
        change = paired_interval(draws, resampled_maps(matches), before)
        against = f"{change.change:+.0%} ({change.low:+.0%}, {change.high:+.0%})"
        with compiled(arguments, made.path) as head:
            integer = figures(evaluate(head, examples, head.decoder))[0], f"{weight_bytes(head.program.graph):,}"
        rows.append([f"`{name}`", f"{made.parameters:,}", clock.seconds, *figures(matches), against, *integer])
    common.publish(arguments, PAGE, "training", rows, common.on_one_thread())


def few_bits(arguments, examples, trained):
    options = labelled(arguments, "train") | {"recipe": "sampled", "weight_bits": 2}
    aware = hcompile.train_head("box32", trained.with_stem("aware"), **options).path
    rows = [["`box32`", "weight bytes", "integer mAP %", "AP50 %"]]
    for name, path, settings in (
        ("trained in float, compiled to 8 bits", trained, {}),
        (
            "trained in float, compiled with `--weight-bits 2 --fine-tune 0`",
            trained,
            {"weight_bits": 2, "fine_tune": 0},
        ),
        ("trained with `--weight-bits 2`", aware, {}),
    ):
        with compiled(arguments, path, **settings) as head:
            rows.append(
                [name, f"{weight_bytes(head.program.graph):,}", *figures(evaluate(head, examples, head.decoder))]
            )
    common.publish(arguments, PAGE, "bits", rows)


if __name__ == "__main__":
    arguments = start(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        accuracy(arguments, validation(arguments), Path(folder))
        few_bits(arguments, validation(arguments), Path(folder, "0.pt"))
