"""Pairs each labelled image with its file and its row of the features, and checks that they agree."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hcompile.data.dataset import SLACK, UNKNOWN_SIZE, Box, Dataset, Sample, with_size
from hcompile.data.features import Features
from hcompile.data.images import Size, image_size, images_among
from hcompile.data.paths import first_existing, list_files, match_names
from hcompile.errors import InputError
from hcompile.runtime.decode import image_ids
from hcompile.runtime.preprocess import same_shape
from hcompile.terminal import complain

FAR = 0.1  # of an image's side: more than an object that the edge cuts off explains
STRAY_SHARE = 0.01  # large public sets have a few boxes that miss their images

Rows = list[tuple[Sample, int]]  # each image, and its row of the features


def sizes_in(dataset: Dataset, folder: Path) -> dict[str, Size | None]:
    """Each image's name in `folder`, and the size that its boxes refer to."""
    return {each.name: None if each.size == UNKNOWN_SIZE else each.size for each in _on_disk(dataset, folder)}


def rows_in(dataset: Dataset, features: Features) -> Rows:
    """The samples that have features, under the features' names for them, and their rows."""
    folder = features.folder if features.folder and features.folder.is_dir() else dataset.image_folder
    in_doubt = any(sample.size == UNKNOWN_SIZE or _looks_rotated(sample) for sample in dataset.samples)
    samples = _on_disk(dataset, folder) if in_doubt or (features.folder and not features.names) else dataset.samples
    if features.names and features.size:
        pairs = _rows_by_name(dataset, samples, features)
    elif len(features) == len(samples):
        pairs = list(zip(samples, range(len(features)), strict=True))
    else:
        raise InputError(
            f"{features.label} has {len(features)} images and {dataset.path} has {len(samples)}; "
            "a plain array must have one row for each, in order"
        )
    _check_boxes(dataset, [sample for sample, _ in pairs if not sample.fault], folder)
    return pairs


def _rows_by_name(dataset: Dataset, samples: list[Sample], features: Features) -> Rows:
    assert features.names and features.size
    size, rows = features.size, {name: row for row, name in enumerate(features.names)}
    found = match_names([sample.name for sample in samples], features.names, features.folder, dataset.path)
    if not found:
        raise InputError(
            f"{features.label} has none of the images of {dataset.path}: "
            f"it has names like {features.names[0]}, and the labels have {samples[0].name}"
        )
    samples = [replace(sample, name=found[sample.name]) for sample in samples if sample.name in found]
    pairs = [(sample, rows[sample.name]) for sample in _with_true_sizes(samples, lambda name: size(rows[name]))]
    for sample, row in pairs:
        if not sample.fault and not same_shape(sample.size, size(row)):
            rotated = ", as after an EXIF rotation" if same_shape(sample.size[::-1], size(row)) else ""
            raise InputError(
                f"{sample.name} is {_format_size(sample.size)} for {dataset.path}, but {_format_size(size(row))} in "
                f"{features.label}{rotated}; make the features again, with these labels as --annotations"
            )
    return pairs


def _on_disk(dataset: Dataset, folder: Path) -> list[Sample]:
    """The samples, under their files' names where `folder` has them."""
    found = {sample.name: sample.name for sample in dataset.samples}
    # A folder that the user names comes before the absolute paths in the labels.
    overruled = folder != dataset.image_folder and any(Path(name).is_absolute() for name in found)
    if overruled or not all(first_existing([folder / name]) for name in found):
        present = images_among(list_files(folder)) if folder.is_dir() else []
        found |= match_names(list(found), present, folder, dataset.path)
    samples = [replace(sample, name=found[sample.name]) for sample in dataset.samples]
    return _with_true_sizes(
        samples, lambda name: image_size(file) if (file := first_existing([folder / name])) else None
    )


def _check_boxes(dataset: Dataset, samples: list[Sample], folder: Path) -> None:
    """Boxes that mostly miss their images are in other units, or another orientation, than they claim."""
    if unknown := next((sample for sample in samples if sample.size == UNKNOWN_SIZE), None):
        raise InputError(
            f"{dataset.path} gives no width and height for {unknown.name}, and that image is not in {folder}; "
            "put it there, or use a feature cache, which records sizes"
        )
    far = [sample for sample in samples if not _fits(sample.boxes, sample.size, FAR)]
    if far and all(_looks_rotated(sample) and not first_existing([folder / sample.name]) for sample in far):
        raise InputError(
            f"{dataset.path}: the boxes of {far[0].name} fit {_format_size(far[0].size[::-1])}, not its stated "
            f"{_format_size(far[0].size)}, as if that were its size before an EXIF rotation; "
            f"put the images in {folder}, or swap the width and height of each rotated one"
        )
    boxes = [(sample, box) for sample in samples for box in sample.boxes]
    if strays := [(sample, box) for sample, box in boxes if not _is_centred_in(box, sample.size)]:
        sample, box = strays[0]
        fault = (
            f"{dataset.path}: the box [{box.x:g}, {box.y:g}, {box.width:g}, {box.height:g}] of {sample.name} has its "
            f"centre outside that {_format_size(sample.size)} image ({len(strays)} of {len(boxes)} boxes do)"
        )
        if len(strays) > STRAY_SHARE * len(boxes):
            raise InputError(f"{fault}; a box is x, y, width and height, in the pixels of the stated size")
        complain(fault)
    if any(box.width for _, box in boxes) and all(max(box[1:5]) <= 1 for _, box in boxes):
        raise InputError(f"{dataset.path}: every box lies within one pixel; give them in pixels, not from 0 to 1")


def unlabelled_rows(features: Features, frame: Size) -> Rows:
    """Images of unknown size fill the `frame`."""
    names = features.names or [str(row) for row in range(len(features))]
    ids = image_ids(names)
    size, rows = features.size or (lambda _: frame), {name: row for row, name in enumerate(names)}
    samples = (with_size(Sample(ids[rows[name]], name, UNKNOWN_SIZE, []), lambda x: size(rows[x])) for name in names)
    return list(zip(samples, range(len(names)), strict=True))


def _format_size(size: Size) -> str:
    return f"{size[0]} x {size[1]}"


def _is_centred_in(box: Box, size: Size) -> bool:
    return 0 <= box.x + box.width / 2 <= size[0] and 0 <= box.y + box.height / 2 <= size[1]


def _fits(boxes: list[Box], size: Size, slack: float = SLACK) -> bool:
    width, height = size[0] * (1 + slack), size[1] * (1 + slack)
    return all(box.x + box.width <= width and box.y + box.height <= height for box in boxes)


def _looks_rotated(sample: Sample) -> bool:
    return not _fits(sample.boxes, sample.size) and _fits(sample.boxes, sample.size[::-1])


def _with_true_sizes(samples: list[Sample], upright_size: Callable[[str], Size | None]) -> list[Sample]:
    """Fills in unknown sizes, and corrects a tool that drew boxes on upright images but noted their stored sizes.

    One image whose boxes fit only upright gives the tool away, for the images whose boxes fit both ways too.
    """

    def is_rotated(sample: Sample) -> bool:
        fits = not sample.fault and _fits(sample.boxes, sample.size[::-1])
        size = with_size(replace(sample, size=UNKNOWN_SIZE), upright_size).size if fits else UNKNOWN_SIZE
        return not same_shape(size, sample.size) and same_shape(size, sample.size[::-1])

    samples = [with_size(sample, upright_size) for sample in samples]
    if not any(_looks_rotated(sample) and is_rotated(sample) for sample in samples):
        return samples
    return [replace(sample, size=sample.size[::-1]) if is_rotated(sample) else sample for sample in samples]
