"""Reads labels in whichever format a file or folder has them, and lists of class names."""

from pathlib import Path

import msgspec

from hcompile.data import coco, voc, yolo
from hcompile.data.dataset import ClassName, Dataset
from hcompile.data.paths import splits_in
from hcompile.data.splits import check_one_split, folder_of, has_list, root_of
from hcompile.data.yolo_config import DATA_SUFFIXES, DataFile, data_file_in, read_data_file, read_names
from hcompile.errors import InputError, reading
from hcompile.terminal import complain

ROBOFLOW_FILE = "_annotations.coco.json"
UNSUPPORTED = (".csv", ".tsv", ".jsonl", ".ndjson", ".tfrecord", ".zip")
ADVICE = "name a COCO JSON file, a YOLO data.yaml, or the folder of a COCO, YOLO, Pascal VOC or labelme export"


def read_dataset(path: Path, training: bool = False) -> Dataset:
    """Of a whole export, the validation split, or the training split."""
    split, suffix = "train" if training else "val", path.suffix.lower()
    if path.is_dir():
        dataset = _read_export(path, split)
    elif suffix in DATA_SUFFIXES:
        dataset = yolo.read_split(read_data_file(path), split)
    elif suffix == ".txt":
        dataset = yolo.read_yolo(path, [path], split, None) or voc.read_voc(path, root_of(path), split)
    elif suffix in UNSUPPORTED:
        raise InputError(f"{path}: labels in a {suffix} file are not supported; {ADVICE}")
    elif suffix == ".xml" or (isinstance(content := coco.load_json(path), dict) and "shapes" in content):
        dataset = voc.read_voc(path, path.parent, split)
    else:
        dataset = coco.from_coco(content, path)
    if dataset is None:
        raise InputError(f"{path} has no COCO annotations, and no YOLO or VOC labels for its images; {ADVICE}")
    return dataset


def read_class_names(path: Path, class_count: int) -> tuple[list[str], list[int] | None]:
    """Names, and category ids if the file has them: from an annotation file, a JSON list, or one name a line."""
    is_json = path.suffix.lower() == ".json"
    content = coco.load_json(path) if is_json else None
    if isinstance(content, dict) or path.is_dir():
        dataset = coco.from_coco(content, path) if is_json else read_dataset(path)
        ids = dataset.category_ids(class_count)
        return dataset.names_of(ids), ids
    with reading(f"{path} as a list of class names", msgspec.ValidationError):
        names = msgspec.convert(content if is_json else list(read_names(path).values()), list[ClassName | int])
    if len(names) != class_count:
        raise InputError(f"the head has {class_count} classes, but {path} names {len(names)}")
    return [str(name) for name in names], None


def _read_export(export: Path, split: str) -> Dataset | None:
    if (export / ROBOFLOW_FILE).is_file():
        return read_dataset(export / ROBOFLOW_FILE)
    data = data_file_in(export)
    sources = data.sources(split) if data else {}
    lost = [named for named, place in sources.items() if place is None]
    # A folder's name can stand in for a folder that has moved, but not for a list, nor for one folder of several.
    if data and sources and (not lost or len(sources) > 1 or lost[0].lower().endswith(".txt")):
        return yolo.read_split(data, split)
    if has_list(split, export) and (listed := _read_label_files(export, split, data)):
        return listed
    folder = folder_of(split, export)
    if (folder / ROBOFLOW_FILE).is_file():
        return read_dataset(folder / ROBOFLOW_FILE)
    dataset = _read_label_files(folder, split, data)
    check_one_split(folder, [sample.name for sample in dataset.samples] if dataset else [])
    if data and lost and dataset:
        complain(f"{data.path} names {lost[0]} for {split}, which is not there; {folder} is used")
    return dataset or _read_only_json(folder, split) or _read_only_json(export, split)


def _read_label_files(folder: Path, split: str, data: DataFile | None) -> Dataset | None:
    return yolo.read_yolo(folder, [folder], split, data) or voc.read_voc(folder, folder, split)


def _read_only_json(folder: Path, split: str) -> Dataset | None:
    """As COCO itself, CVAT, FiftyOne and Label Studio lay it out."""
    files = sorted(folder.glob("annotations/instances*.json")) or sorted(folder.glob("annotations/*.json"))
    files = files or sorted(folder.glob("*.json"))
    own = [file for file in files if split in splits_in(file.stem)]
    if len(chosen := own or files) == 1 and (own or not splits_in(chosen[0].stem)):
        return read_dataset(chosen[0])
    if files:
        names = ", ".join(file.name for file in chosen[:4])
        raise InputError(f"{files[0].parent} has no one file for the {split} split, but {names}; name the file to use")
    return None
