"""The parity report of one head on one set of images."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch

from hcompile import __version__
from hcompile.compiler.frontend.network import is_onnx
from hcompile.compiler.ir import storage
from hcompile.data.dataset import Dataset, Sample
from hcompile.data.features import fingerprint
from hcompile.errors import HcompileError, InputError, prefixed
from hcompile.files import sha256
from hcompile.outputs import files_in
from hcompile.runtime.loader import check_shape
from hcompile.targets import get_target
from hcompile.targets.base import RunOptions
from hcompile.verify import verdict
from hcompile.verify.assessment import assess, suspects
from hcompile.verify.backends import TARGET_OF, Backends, ModelUnderTest, is_inexact
from hcompile.verify.comparison import FLOAT
from hcompile.verify.exactness import check_exactness
from hcompile.verify.explanation import explain_cause, name_classes
from hcompile.verify.matching import PROTOCOL
from hcompile.verify.measurement import ImageSet, Measured, measure
from hcompile.verify.report import Check, SetReport, worst
from hcompile.verify.resume import BatchCheckpoint
from hcompile.verify.schedule import Schedule, plan_schedule


@dataclass(frozen=True)
class Gate:
    heads: Sequence[str] | None
    max_drop: float
    options: RunOptions
    expected_map: float | None = None
    baseline: SetReport | None = None


@dataclass(frozen=True)
class Evidence:
    """A report, and what its pictures are drawn from."""

    report: SetReport
    samples: list[Sample]
    measured: Measured
    category_ids: list[int]
    pictures: Path | None


class SetRun:
    """One head and one set. Making it finds what is wrong with them, so that a run of many sets fails early."""

    def __init__(self, name: str, model: ModelUnderTest, images: ImageSet, dataset: Dataset | None, gate: Gate) -> None:
        self.name, self.model, self.images, self.dataset, self.gate = name, model, images, dataset, gate
        program = model.program
        self.schedule = plan_schedule(model, gate.heads, len(images.rows))
        self.is_scored = bool(model.decoder() and dataset)
        self.category_ids, self.class_names = list[int](), program.class_names
        if dataset and self.is_scored:
            self.category_ids, self.class_names = dataset.classes_for(program)
        elif gate.expected_map is not None:
            raise InputError("--expect-map needs a model with a --decoder")
        self.data_hash = _digest([(sample.name, sample.size, sample.boxes) for sample in images.samples])
        if gate.baseline and gate.baseline.fingerprint != self.data_hash:
            raise InputError(f"the baseline scored other images or labels than {name} has")

    def run(self, output: Path | None, progress: bool) -> Evidence:
        model, images, dataset, gate = self.model, self.images, self.dataset, self.gate
        manifest, samples = model.program.manifest, images.samples
        if model.program.is_head:
            with prefixed(images.features.label):
                check_shape(model.program, images[0].shape)

        checks = [verdict.files_check(model.folder, model.faults)] if model.folder else []
        mismatches = {}
        with Backends(model, gate.options) as backends:
            schedule = self._runnable(backends, checks)
            # Nothing shows whether a decoder of the user's own has changed, so its results are not kept.
            resume = BatchCheckpoint(None if model.program.function else output, self._key(schedule))
            measured = measure(backends, schedule, images, resume, progress)
            for target in (each for each in measured.by_head if each in TARGET_OF and not is_inexact(each)):
                seen = measured.by_head[target]
                mismatches[target], check = check_exactness(backends, target, seen, images, schedule.is_small)
                checks.append(check)
        if measured.out_of_range:
            checks.append(verdict.range_check(measured.out_of_range, len(samples)))

        heads, accuracy, accepting, passing = assess(
            model, schedule.names, measured, samples if self.is_scored else None, self.category_ids, gate.max_drop
        )
        for name, result in heads.items():
            result.runtime = _runtime(name, gate.options)
        if is_onnx(manifest.checkpoint.path):
            heads[FLOAT].runtime = _runtime("onnx", gate.options)
        unmatched = accuracy.pop(FLOAT)
        checks += [check for own in accuracy.values() for check in own]
        if not (self.is_scored and accuracy):
            checks.append(verdict.unscored_check(bool(dataset), decoded=bool(self.class_names)))
        if gate.expected_map is not None:
            checks.append(verdict.expected_map_check(heads[FLOAT].mAP, gate.expected_map, suspects(model)))
        if gate.baseline:
            checks.append(verdict.baseline_check(heads, gate.baseline, gate.max_drop))
        checks += unmatched

        notes = self._notes(measured)
        if lossy := next((name for name, own in accuracy.items() if worst(own) == "fail"), None):
            only_rounded = not (model.faults or measured.out_of_range or mismatches.get(lossy))
            notes += explain_cause(lossy, heads[lossy], manifest, accepting) if only_rounded else []
            notes += name_classes(heads[lossy], heads[FLOAT], self.class_names)
        report = SetReport(
            name=self.name,
            verdict=worst(checks),
            images=len(samples),
            annotated_images=len(dataset.samples) if dataset else None,
            fingerprint=self.data_hash,
            heads=heads,
            mismatches=mismatches,
            checks=checks,
            max_drop=gate.max_drop,
            least_max_drop=passing,
            notes=notes,
            class_names=self.class_names,
            checkpoint=manifest.checkpoint,
            settings=manifest.settings,
            provenance=manifest.provenance,
            rounding_costs=manifest.rounding_costs,
        )
        pictures = images.features.folder or (dataset.image_folder if dataset else None)
        return Evidence(_in_unicode(report), samples, measured, self.category_ids, pictures)

    def _runnable(self, backends: Backends, checks: list[Check]) -> Schedule:
        """An artifact that is already known to be altered may not run at all, which is one more failure."""
        names, sampled = list(self.schedule.names), list(self.schedule.sampled)
        for name in [each for each in names + sampled if each in TARGET_OF] if self.model.faults else ():
            try:
                backends.head(name)(*self.images.batch(self.model.program, [0]))
            except HcompileError as error:
                checks.append(Check(f"{name} runs", "fail", f"{name} head: {error}"))
                (names if name in names else sampled).remove(name)
        return self.schedule._replace(names=names, sampled=sampled)

    def _notes(self, measured: Measured) -> list[str]:
        settings = self.model.program.manifest.settings
        notes, scored, cap = [], len(self.images.rows), settings.max_detections
        if self.dataset and scored < len(self.dataset.samples):
            notes.append(f"Scored {scored} of {len(self.dataset.samples)} annotated images.")
        labelled = {box.category for sample in self.images.samples for box in sample.boxes}
        if self.is_scored and (unknown := labelled - set(self.category_ids)):
            count = len(labelled - unknown)
            notes.append(
                f"mAP is over the {count} of {len(labelled)} labelled categories that the head has a class for."
            )
        if settings.decisions:
            notes.append("With --decisions the float head is gated too, so its mAP is lower than without them.")
        if capped := sum(len(each.detections) == cap for each in measured.by_head[FLOAT]):
            notes.append(f"The float head reached the cap of {cap} detections in {capped} of {scored} images.")
        if self.is_scored and (crowded := self._beyond_protocol(measured)):
            notes.append(
                f"COCO's cap: mAP counts only the best {PROTOCOL.maxDets[-1]} detections of a class in an image, "
                f"whatever --max-detections is. {crowded} of {scored} images have more labels or detections of a class."
            )
        if slow := [] if self.schedule.is_small else self.schedule.sampled:
            count = len(measured.by_head.get(slow[0], ()))
            notes.append(
                f"The {slow[0]} head is slow on a model this large, so it ran on {count} images, for exactness."
            )
        notes += [
            f"The {name} target is not bit-exact, so it is held to the float head by agreement and mAP alone."
            for name in measured.by_head
            if is_inexact(name)
        ]
        runtimes = [_runtime(name, self.gate.options) for name in measured.by_head if name in TARGET_OF]
        return [*notes, f"The targets ran on: {'; '.join(runtimes)}."] if runtimes else notes

    def _beyond_protocol(self, measured: Measured) -> int:
        """How many images have more labels or detections of one class than COCO counts."""
        count = 0
        for sample, seen in zip(self.images.samples, measured.by_head[FLOAT], strict=True):
            lists = [box.category for box in sample.boxes if not box.crowd], seen.detections[:, 5].tolist()
            count += any(max(Counter(each).values(), default=0) > PROTOCOL.maxDets[-1] for each in lists)
        return count

    def _key(self, schedule: Schedule) -> str:
        """The first image's features stand for the backbone."""
        model, folder = self.model, self.model.folder
        shipped = [sha256(folder / name) for name in files_in(folder)] if folder else []
        head = [storage.to_bytes(model.program.graph), model.program.manifest, model.checkpoint_hash, shipped]
        runtimes = [(name, _runtime(name, self.gate.options)) for name in schedule.names]
        return _digest([__version__, head, schedule, runtimes, self.data_hash, fingerprint(self.images[0])])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(msgspec.to_builtins(value)).encode()).hexdigest()[:16]


def _in_unicode(report: SetReport) -> SetReport:
    """A file name may hold bytes that are not text. They become escapes, so that every form can be written."""
    text = json.dumps(msgspec.to_builtins(report), ensure_ascii=False)
    escaped = re.sub("[\ud800-\udfff]", lambda found: rf"\\u{ord(found[0]):04x}", text)
    return msgspec.convert(json.loads(escaped), SetReport)


def _runtime(head: str, options: RunOptions) -> str:
    if head in TARGET_OF:
        return get_target(TARGET_OF[head]).runtime(options)
    return f"torch {torch.__version__}" if head == FLOAT else f"hcompile {__version__}"
