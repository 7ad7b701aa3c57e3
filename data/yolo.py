"""Reads YOLO labels: a text file of boxes for each image."""

import os
from pathlib import Path

from hcompile.data.dataset import MAX_LABEL_BYTES, SLACK, UNKNOWN_SIZE, Box, Dataset, Sample, with_size
from hcompile.data.images import UNSUPPORTED, Size, image_size, images_among, list_images
from hcompile.data.paths import (
    IMAGE_FOLDERS,
    absolute,
    first_existing,
    list_files,
    match_names,
    parallel_folder,
    without_suffix,
)
from hcompile.data.splits import in_list, in_split, read_list, root_of
from hcompile.data.yolo_config import NAME_FILES, DataFile, Names, classes_and_keypoints
from hcompile.errors import InputError, reading
from hcompile.files import read_text
from hcompile.terminal import complain


def read_split(data: DataFile, split: str) -> Dataset:
    """The split that a data file names."""
    sources = data.sources(split)
    if not sources:
        raise InputError(f"{data.path} names no {split} split; name the folder or list of images to use")
    if lost := next((named for named, place in sources.items() if place is None), None):
        raise InputError(f"{data.path} names {lost} for {split}, which is not there; correct that path")
    if dataset := read_yolo(data.path, list(filter(None, sources.values())), split, data):
        return dataset
    raise InputError(
        f"no image in {', '.join(sources)} of {data.path} has a YOLO label file, beside it or in the same place "
        "under labels/ as it is under images/"
    )


def read_yolo(path: Path, sources: list[Path], split: str, data: DataFile | None) -> Dataset | None:
    """From folders, or lists, of images. None if no image there has a label file."""
    labelled = [_labelled_images(source, split, data) for source in sources]
    images = {image: file for _, files in labelled for image, file in files.items()}
    if not (first := next(filter(None, images.values()), None)):
        return None
    folder = Path(os.path.commonpath([folder for folder, _ in labelled]))
    names, keypoints = classes_and_keypoints(first.parent, data)
    samples, notes = [], {}
    for position, (image, file) in enumerate(images.items()):
        sample = Sample(position, image.relative_to(folder).as_posix(), UNKNOWN_SIZE, [])
        samples.append(sample := with_size(sample, lambda name: image_size(folder / name)))
        rows = _read_rows(file, names, keypoints) if file else []
        if len(set(rows)) < len(rows):
            notes["repeats a row; a repeated row counts once"] = file
        if any(len(row) == 6 for row in rows):
            notes["has a sixth column; it is taken for a confidence or a track, and every row counts"] = file
        # Rows that differ only in the sixth column are one box. Two outlines with one box are two objects.
        distinct = dict.fromkeys(row[:5] if len(row) == 6 else row for row in rows)
        sample.boxes.extend(_box(row, sample.size, keypoints) for row in distinct)
    for note, file in notes.items():
        complain(f"{file} {note}")
    used = sorted({box.category for sample in samples for box in sample.boxes})
    return Dataset(path, samples, names or {id_: f"class {id_}" for id_ in used}, folder, bool(names))


def _labelled_images(source: Path, split: str, data: DataFile | None) -> tuple[Path, dict[Path, Path | None]]:
    """A folder that holds the images of `source`, and the label file of each."""
    if not source.is_dir():
        images = _listed_images(source, data)
        return _common_folder(images) if images else absolute(source).parent, _label_files(images)
    inner = first_existing(source / name for name in IMAGE_FOLDERS) if (source / "labels").is_dir() else None
    folder = absolute(inner or parallel_folder(source, ["labels"], IMAGE_FOLDERS))
    names = list_files(folder)
    names = list_images(folder) if any(map(UNSUPPORTED.search, names)) else images_among(names)  # which names those
    files = _label_files([folder / name for name in names])
    if not any(files.values()):
        return folder, files
    labels = parallel_folder(folder, IMAGE_FOLDERS, ["labels"])
    if labels != folder:  # beside the images are other text files too
        texts = {labels / name for name in list_files(labels) if name.endswith(".txt") and name not in NAME_FILES}
        if stray := texts - set(files.values()):
            complain(f"label files with no image in {folder} are left out: {len(stray)}, such as {min(stray)}")
    images = [folder / name for name in in_split(folder, names, split)]
    return folder if len(images) == len(names) else _common_folder(images), {image: files[image] for image in images}


def _listed_images(file: Path, data: DataFile | None) -> list[Path]:
    entries = read_list(file)
    root = data.path.parent if data and absolute(file).is_relative_to(absolute(data.path.parent)) else root_of(file)
    for start in (file.parent, root, absolute(root).parent, Path()):
        if entries and images_among(entries) == entries and all(first_existing([start / entry]) for entry in entries):
            return sorted({absolute(start / entry) for entry in entries}, key=str)
    present = images_among(list_files(root))
    return [absolute(root / name) for name in in_list(file, root, present)] if present else []


def _common_folder(images: list[Path]) -> Path:
    return Path(os.path.commonpath([image.parent for image in images]))


def _label_files(images: list[Path]) -> dict[Path, Path | None]:
    """Each lies where its image does, but under labels/ for the last images/; else beside it."""
    by_folder: dict[Path, list[Path]] = {}
    for image in images:
        by_folder.setdefault(image.parent, []).append(image)
    files: dict[Path, Path | None] = dict.fromkeys(images)
    for folder, own in by_folder.items():
        labels = parallel_folder(folder, IMAGE_FOLDERS, ["labels"])
        labels = (labels == folder and first_existing([folder / "labels"])) or labels  # as predictions are saved
        texts = {
            without_suffix(file.name): file for file in labels.glob("*.[tT][xX][tT]") if file.name not in NAME_FILES
        }
        found = match_names([image.stem for image in own], list(texts), None, folder)
        files |= {image: texts[found[image.stem]] for image in own if image.stem in found}
    return files


def _read_rows(path: Path, names: Names, keypoints: int) -> list[tuple[float, ...]]:
    rows = []
    for number, line in enumerate(read_text(path, MAX_LABEL_BYTES).splitlines(), start=1):
        if line.strip():
            with reading(f"{path}, line {number}"):
                rows.append(tuple(map(float, line.split())))
                _check_row(rows[-1], names, keypoints)
    return rows


def _check_row(row: tuple[float, ...], names: Names, keypoints: int) -> None:
    category, *values = row
    if not category.is_integer() or category < 0 or (names and category not in names):
        raise ValueError(f"there is no class {category:g}" + (f" among the {len(names)} named" if names else ""))
    is_box = _is_box(row, keypoints)
    if not is_box and keypoints:
        raise ValueError(f"by kpt_shape, a row has {5 + keypoints} numbers, not {len(row)}")
    if not is_box and len(values) > 5 and (len(values) % 2 or 2 in values[6::3]):
        raise ValueError("it is no polygon; if keypoints follow the box, give their kpt_shape in data.yaml")
    if len(values) < 4 or not all(-SLACK <= value <= 1 + SLACK for value in (values[:4] if is_box else values)):
        raise ValueError("expected a class, then centre x, centre y, width and height (or a polygon) from 0 to 1")


def _is_box(row: tuple[float, ...], keypoints: int) -> bool:
    """Keypoints may follow a box, and then a confidence or a track."""
    return len(row) in (5, 6, 5 + keypoints, 6 + keypoints)


def _box(row: tuple[float, ...], size: Size, keypoints: int) -> Box:
    xs, ys = row[1::2], row[2::2]
    if _is_box(row, keypoints):
        xs, ys = ((centre - max(side, 0) / 2, centre + max(side, 0) / 2) for centre, side in (xs[:2], ys[:2]))
    return Box.around(int(row[0]), [x * size[0] for x in xs], [y * size[1] for y in ys])
