"""From images or features to COCO results and pictures."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hcompile.data.backbone import BackboneLike
from hcompile.data.drawing import draw_boxes
from hcompile.data.features import FeaturesLike
from hcompile.data.images import open_image
from hcompile.data.paths import first_existing
from hcompile.data.sources import FeatureReader, Requirements, open_labels
from hcompile.errors import InputError, SetupError, SkippedImagesError, prefixed, refuse_unused
from hcompile.files import StrPath, write_json
from hcompile.outputs import check_replaceable, replacing_folder
from hcompile.runtime.arrays import as_batch
from hcompile.runtime.decode import DecodingFunction, coco_results
from hcompile.runtime.loader import load
from hcompile.terminal import counted

KIND = "detections"
DRAW_THRESHOLD = 0.2


def run_head(
    folder: StrPath,
    output: StrPath | None = None,
    *,
    features: FeaturesLike | None = None,
    images: StrPath | None = None,
    backbone: BackboneLike | None = None,
    decoder: str | DecodingFunction | None = None,
    annotations: StrPath | None = None,
    limit: int | None = None,
    draw_threshold: float | None = None,
    progress: bool = False,
) -> list[dict[str, Any]]:
    """COCO results. `output` gets them as results.json, and a picture of each image that is at hand.

    `annotations` supplies image ids, sizes and category ids. Without any sizes, boxes are in the frame's pixels.
    Images that are damaged or out of range do not stop the rest; `SkippedImagesError` names them at the end.
    """
    if Path(folder).is_file():
        raise InputError(f"{folder} is not a compiled head; compile it first: hcompile {folder} --target onnx-int8")
    if not 0 <= (least := DRAW_THRESHOLD if draw_threshold is None else draw_threshold) <= 1:
        raise InputError(f"--draw-threshold must be from 0 to 1, not {draw_threshold}")
    if output:
        check_replaceable(Path(output), KIND)
    dataset, reader, faults = open_labels(annotations), FeatureReader(backbone), []
    results: list[dict[str, Any]] = []
    with ExitStack() as stack:
        head = stack.enter_context(load(folder, decoder=decoder))
        program, manifest = head.program, head.program.manifest
        program.decoder()  # refuses a model that has none
        needs = Requirements.of_program(program)
        source, rows = reader.open(needs, features, images, dataset, limit, lenient=True)
        reader.check_backbone(needs.backbone)
        within = source.folder if output else None
        files = [within and first_existing([within / sample.name]) for sample, _ in rows]
        if draw_threshold is not None and not any(files):
            refuse_unused("draw_threshold", "pictures need the images, and an output folder")
        category_ids, class_names = manifest.category_ids or list(range(program.class_count)), program.class_names
        if dataset:
            category_ids, class_names = dataset.classes_for(program)
        draft = stack.enter_context(replacing_folder(Path(output), KIND)) if output else None
        pictures = _picture_names([sample.name for sample, _ in rows])
        for (sample, row), file, picture_name in zip(counted("run", rows, progress), files, pictures, strict=True):
            try:
                if sample.fault:
                    raise InputError(sample.fault)
                image, picture = source[row], file and open_image(file, sample.size).resize(sample.size)
                with prefixed(source.label):
                    (detections,) = head.detect(as_batch([image]), [sample.size], [sample.name])
            except SetupError:
                raise
            except InputError as error:
                faults.append(error)
                continue
            named = {"file_name": sample.name} if source.names else {}
            results += [each | named for each in coco_results(sample.id, detections, category_ids)]
            if draft and picture:
                draw_boxes(picture, detections[detections[:, 4] >= least], class_names)
                picture.save(draft / picture_name, quality=90)
        if len(faults) == len(rows):
            raise faults[0]
        if draft:
            write_json(draft / "results.json", results)
    if faults:
        done = f"ran {len(rows) - len(faults)} images" + (f" into {output}" if output else "")
        raise SkippedImagesError(done, list(map(str, faults)), results)
    return results


def _picture_names(images: list[str]) -> list[str]:
    """Numbered if any two would otherwise be one file, on a file system that ignores case."""
    stems = [Path(name).stem for name in images]
    distinct = len({stem.casefold() for stem in stems}) == len(stems)
    return [f"{stem}.jpg" if distinct else f"{number}_{stem}.jpg" for number, stem in enumerate(stems)]
