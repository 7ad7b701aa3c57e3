"""From images or features to COCO results and pictures."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hcompile.data.backbone import BackboneLike
from hcompile.data.dataset import coco_results, rows_of
from hcompile.data.features import FeaturesLike
from hcompile.data.images import draw_boxes, open_image
from hcompile.data.sources import open_labels, open_scored_features
from hcompile.errors import InputError, prefixed
from hcompile.files import StrPath, write_json
from hcompile.outputs import check_replaceable, replacing_folder
from hcompile.runtime.loader import load
from hcompile.terminal import counted

KIND = "detections"


def run_head(
    folder: StrPath,
    output: StrPath | None = None,
    *,
    features: FeaturesLike | None = None,
    images: StrPath | None = None,
    backbone: BackboneLike | None = None,
    annotations: StrPath | None = None,
    limit: int | None = None,
    draw_threshold: float = 0.2,
    progress: bool = False,
) -> list[dict[str, Any]]:
    """COCO results. `output` gets them as results.json, and a picture of each image that is at hand.

    `annotations` supplies image ids, sizes and category ids. Without any sizes, boxes are in the frame's pixels.
    """
    if Path(folder).is_file():
        raise InputError(f"{folder} is not a compiled head; compile it first: hcompile {folder} --target onnx-int8")
    if not 0 <= draw_threshold <= 1:
        raise InputError(f"--draw-threshold must be from 0 to 1, not {draw_threshold}")
    if output:
        check_replaceable(Path(output), KIND)
    dataset = open_labels(annotations)
    results: list[dict[str, Any]] = []
    with ExitStack() as stack:
        head = stack.enter_context(load(folder))
        program, manifest = head.program, head.program.manifest
        source = open_scored_features(
            features, images, backbone, dataset, manifest.settings, manifest.settings.grid, limit
        )
        rows = rows_of(source, dataset, head.decoder.frame)[:limit]
        if images and not any(source.folder and (source.folder / sample.name).is_file() for sample, _ in rows):
            advice = "" if source.names or dataset else "; a plain array needs --annotations to name them"
            raise InputError(f"none of the images of {source.label} is in {images}{advice}")
        category_ids, class_names = manifest.category_ids or list(range(program.class_count)), program.class_names
        if dataset:
            category_ids, class_names = dataset.classes_for(program)
        draft = stack.enter_context(replacing_folder(Path(output), KIND)) if output else None
        pictures = _picture_names([sample.name for sample, _ in rows])
        for (sample, row), picture_name in zip(counted("run", rows, progress), pictures, strict=True):
            image = source[row]
            with prefixed(source.label):
                (detections,) = head.detect(image[None], [sample.size], [sample.name])
            named = {"file_name": sample.name} if source.names else {}
            results += [each | named for each in coco_results(sample.id, detections, category_ids)]
            if draft and source.folder and (source.folder / sample.name).is_file():
                picture = open_image(source.folder / sample.name, sample.size).resize(sample.size)
                draw_boxes(picture, detections[detections[:, 4] >= draw_threshold], class_names)
                picture.save(draft / picture_name, quality=90)
        if draft:
            write_json(draft / "results.json", results)
    return results


def _picture_names(images: list[str]) -> list[str]:
    """Numbered if any two would otherwise be one file, on a file system that ignores case."""
    stems = [Path(name).stem for name in images]
    distinct = len({stem.casefold() for stem in stems}) == len(stems)
    return [f"{stem}.jpg" if distinct else f"{number}_{stem}.jpg" for number, stem in enumerate(stems)]
