import copy
import json
import unicodedata
from dataclasses import replace

import numpy as np
import pytest
from faults import refused_cheaply
from PIL import Image
from pycocotools import mask
from scenery import patch_backbone, write_images

from hcompile import InputError
from hcompile.data.features import open_features
from hcompile.data.labels import read_class_names, read_dataset
from hcompile.data.rows import rows_in, sizes_in
from hcompile.data.sources import FeatureReader, Requirements

CLEAN = {
    "info": {},
    "images": [
        {"id": 7, "file_name": "a.jpg", "width": 96, "height": 64},
        {"id": 3, "file_name": "b.jpg", "width": 96, "height": 64},
        {"id": 9, "file_name": "empty.jpg", "width": 96, "height": 64},
    ],
    "categories": [{"id": 1, "name": "cat"}, {"id": 4, "name": "no"}, {"id": 90, "name": "sea lion"}],
    "annotations": [
        {"id": 1, "image_id": 7, "category_id": 1, "bbox": [24, 16, 48, 32], "area": 1536, "iscrowd": 0},
        {"id": 2, "image_id": 7, "category_id": 90, "bbox": [0, 0, 24, 16], "area": 384, "iscrowd": 0},
        {"id": 3, "image_id": 3, "category_id": 4, "bbox": [48, 32, 48, 32], "area": 1536, "iscrowd": 0},
    ],
}
NAMES = ["cat", "no", "sea lion"]
# By image: class index, box, area and crowd.
MEANING = {
    "a.jpg": [(0, 24, 16, 48, 32, 1536, False), (2, 0, 0, 24, 16, 384, False)],
    "b.jpg": [(1, 48, 32, 48, 32, 1536, False)],
    "empty.jpg": [],
}
YOLO = {"a.txt": "0 0.5 0.5 0.5 0.5\n2 0.125 0.125 0.25 0.25\n", "b.txt": "1 0.75 0.75 0.5 0.5\n"}


def plain_features(count=3):
    return open_features(np.zeros((count, 1, 2, 2)), None)


def cached(names, size=(96, 64)):
    return replace(plain_features(len(names)), names=list(names), size=lambda _: size)


def meaning(path):
    dataset = read_dataset(path)
    ids = dataset.category_ids(3)
    assert [dataset.categories[id_] for id_ in ids] == NAMES
    samples = [sample for sample, _ in rows_in(dataset, plain_features(len(dataset.samples)))]
    assert {sample.size for sample in samples} == {(96, 64)}
    return {each.name: [(ids.index(box.category), *box[1:]) for box in each.boxes] for each in samples}


def coco_file(folder, change=None, name="labels.json"):
    coco = copy.deepcopy(CLEAN)
    if change:
        change(coco)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(json.dumps(coco))
    return folder / name


def each(part, **fields):
    """Changes these fields of every entry by a function, or drops them."""

    def change(coco):
        for entry in coco[part]:
            for name, function in fields.items():
                value = entry.pop(name, None)
                entry.update({name: function(value)} if function else {})

    return change


def yolo_folder(root, images="images", labels="labels", texts=YOLO, **saving):
    write_images(root / images, MEANING)
    (root / labels).mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (root / labels / name).write_text(text, **saving)
    (root / "data.yaml").write_text(f"names: [cat, no, sea lion]\nval: {images}\n", **saving)
    return root


SPELLINGS = {
    "clean": None,
    "no info": lambda coco: coco.pop("info"),
    "no area, iscrowd or id": each("annotations", area=None, iscrowd=None, id=None),
    "nulls": each("annotations", area=lambda _: None, iscrowd=lambda _: None),
    "every id 0": each("annotations", id=lambda _: 0),
    "ids as text on one side": each("annotations", image_id=str, category_id=str),
    "ids as words": lambda c: (each("images", id="img{}".format)(c), each("annotations", image_id="img{}".format)(c)),
    "floats from pandas": each("annotations", image_id=float, category_id=float, iscrowd=float, x=lambda _: np.nan),
    "numbers as text": each("annotations", bbox=lambda box: list(map(str, box)), area=str, iscrowd=str),
    "sizes as text": each("images", width=str, height=float),
    "crowd as a boolean": each("annotations", iscrowd=bool),
    "outlines": each("annotations", segmentation=lambda _: {"counts": "0", "size": [1, 1]}),
    "categories out of order": lambda coco: coco["categories"].reverse(),
    "Roboflow's parent": lambda coco: coco["categories"].append({"id": 0, "name": "cat"}),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_coco_files_as_programs_write_them(tmp_path, spelling):
    assert meaning(coco_file(tmp_path, SPELLINGS[spelling])) == MEANING


def test_a_stated_area_and_a_crowd_are_kept(tmp_path):
    path = coco_file(tmp_path, each("annotations", area=lambda _: 5, iscrowd=lambda _: 1))
    assert meaning(path)["b.jpg"] == [(1, 48, 32, 48, 32, 5, True)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (each("images", id=lambda _: 7), "two images share an id"),
        (each("categories", id=lambda _: 1), "two categories share an id"),
        (each("images", width=None), "no width and height for a.jpg"),
        (each("images", height=lambda _: 0), "no width and height for a.jpg"),
        (each("images", height=lambda _: -1), "height"),
        (each("annotations", bbox=lambda box: [2 * value for value in box]), "centre outside"),
        (each("annotations", bbox=lambda _: [0.1, 0.1, 0.5, 0.5]), "in pixels, not from 0 to 1"),
        (each("annotations", bbox=None, segmentation=lambda _: {"size": [9, 9], "counts": "o"}), "segmentation"),
        (each("annotations", image_id=lambda _: 8), "image 8"),
        (each("annotations", category_id=lambda _: 2), "category 2"),
        (each("annotations", bbox=None), "bbox"),
        (each("annotations", bbox=lambda _: [1, 1, -2, 2]), "not x, y, width, height"),
        (each("annotations", bbox=lambda _: [1, np.nan, 2, 2]), "not x, y, width, height"),
        (each("annotations", area=lambda _: -1), "area -1"),
        (lambda coco: coco["images"].clear(), "no images"),
    ],
)
def test_a_faulty_coco_file_is_refused_by_cause(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        rows_in(read_dataset(coco_file(tmp_path, change)), plain_features())


def test_a_roboflow_export_by_split_or_whole(tmp_path):
    coco_file(tmp_path / "valid", name="_annotations.coco.json")
    coco_file(tmp_path / "train", lambda coco: coco["annotations"].clear(), "_annotations.coco.json")
    assert meaning(tmp_path) == meaning(tmp_path / "valid") == MEANING != meaning(tmp_path / "train")
    assert read_dataset(tmp_path).image_folder == tmp_path / "valid"
    assert read_dataset(tmp_path, training=True).image_folder == tmp_path / "train"


@pytest.mark.parametrize("layout", ["images/{}", "{}/images"])
@pytest.mark.parametrize("splits", [("train2017", "val2017"), ("Train", "Validation"), ("a", "b")])
def test_splits_are_found_by_name_or_by_the_data_file(tmp_path, layout, splits):
    folders = [layout.format(split) for split in splits]
    for folder in folders:
        yolo_folder(tmp_path, folder, folder.replace("images", "labels"))
    if splits == ("a", "b"):
        (tmp_path / "data.yaml").write_text("names: [a, b, c]\ntrain: {}\nval: {}".format(*folders))
    assert [read_dataset(tmp_path, training).image_folder for training in (True, False)] == [
        tmp_path / x for x in folders
    ]


@pytest.mark.parametrize("splits", [("train", "test"), ("val2014", "val2017")])
def test_splits_are_never_merged(tmp_path, splits):
    for split in splits:
        yolo_folder(tmp_path, f"images/{split}", f"labels/{split}")
    (tmp_path / "data.yaml").unlink()
    with pytest.raises(InputError, match="no one val split"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("splits", [("obj_Train_data", "obj_valid_data"), ("data/train", "data/val")])
def test_splits_under_other_names_are_not_merged_either(tmp_path, splits):
    for split in splits:
        yolo_folder(tmp_path, split, split)
    (tmp_path / "data.yaml").unlink()
    with pytest.raises(InputError, match="several splits"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(("named", "read"), [("images/test", "test"), ("[images/test]", "test"), ("/elsewhere", "val")])
def test_the_data_file_comes_before_a_folders_name(tmp_path, named, read):
    for split in ("train", "val", "test"):
        yolo_folder(tmp_path, f"images/{split}", f"labels/{split}")
    (tmp_path / "data.yaml").write_text(f"names: [a, b, c]\ntrain: [images/train, images/val]\nval: {named}")
    assert read_dataset(tmp_path).image_folder.name == read
    names = [sample.name for sample in read_dataset(tmp_path, training=True).samples]
    assert names == [f"{split}/{name}" for split in ("train", "val") for name in MEANING]


@pytest.mark.parametrize(("name", "words"), [("data.yaml", "data.yaml: no such file"), ("a.csv", "not supported")])
def test_a_missing_or_foreign_file_is_named(tmp_path, name, words):
    with pytest.raises(InputError, match=f"(?i){words}"):
        read_dataset(tmp_path / name)


def test_training_takes_the_training_split_of_a_yolo_export(tmp_path):
    for split in ("train", "val"):
        yolo_folder(tmp_path, f"images/{split}", f"labels/{split}")
    (tmp_path / "data.yaml").write_text("names: [a, b, c]\ntrain: images/train\nval: images/val")
    for path in (tmp_path, tmp_path / "data.yaml"):
        assert [read_dataset(path, training).image_folder.name for training in (True, False)] == ["train", "val"]


def test_the_real_sets_map_to_their_heads(shared):
    aquarium, coco = read_dataset(shared / "data/aquarium"), read_dataset(shared / "data/coco/instances_val.json")
    assert (len(aquarium.samples), aquarium.category_ids(7)) == (127, [1, 2, 3, 4, 5, 6, 7])
    assert (len(coco.samples), coco.category_ids(80)[10:13], coco.category_ids(80)[-1]) == (300, [11, 13, 14], 90)
    with pytest.raises(InputError, match="91 classes"):
        coco.category_ids(91)


@pytest.mark.parametrize(
    ("images", "labels", "named"),
    [
        ("images", "labels", ["", "images", "labels", "data.yaml"]),
        ("images/val", "labels/val", ["", "images/val", "labels/val", "data.yaml"]),
        ("valid/images", "valid/labels", ["", "valid", "valid/images", "data.yaml"]),
        ("predict", "predict/labels", ["predict", "data.yaml"]),
        ("together", "together", ["together", "data.yaml"]),
    ],
)
def test_yolo_layouts(tmp_path, monkeypatch, images, labels, named):
    yolo_folder(tmp_path, images, labels)
    if "val" in images:
        write_images(tmp_path / images.replace("valid", "train").replace("val", "train"), ["other.jpg"])
    for name in named:
        assert meaning(tmp_path / name) == MEANING
    monkeypatch.chdir(tmp_path / images)
    assert meaning(tmp_path.relative_to(tmp_path)) == MEANING


@pytest.mark.parametrize("saving", [{"newline": "\r\n"}, {"encoding": "utf-8-sig"}, {"encoding": "utf-16"}])
def test_yolo_files_as_windows_saves_them(tmp_path, saving):
    texts = {"a.TXT": "\n 0.0\t0.5  .5 5e-1 0.50 \n\n2 0 0 0.25 0 0.25 0.25 0.1 0.2", "b.txt": YOLO["b.txt"]}
    assert meaning(yolo_folder(tmp_path, texts=texts | {"empty.txt": ""}, **saving)) == MEANING


@pytest.mark.parametrize(
    "text",
    [
        "val: ../valid/images\nnc: 3\nnames: ['cat', 'no', 'sea lion']",
        "path: /moved/elsewhere\nval: valid\\images\nnames:\n  2: sea lion\n  0: cat\n  1: no",
        "path: valid\nval: images  # comment\nnames:\n- cat\n- no\n- sea lion\ndownload: |\n  rm -r .",
    ],
)
def test_data_files_as_people_write_them(tmp_path, text):
    (yolo_folder(tmp_path, "valid/images", "valid/labels") / "data.yaml").write_text(text)
    assert meaning(tmp_path / "data.yaml") == MEANING


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("labels/a.txt", "0 0.5 0.5 0.5 0.5\n0 48 32 10 10", r"a\.txt, line 2.*from 0 to 1"),
        ("labels/a.txt", "0 0,5 0,5 0,5 0,5", "line 1.*0,5"),
        ("labels/a.txt", "0 0.5 0.5 0.5", "line 1"),
        ("labels/a.txt", "0 nan 0.5 0.5 0.5", "line 1"),
        ("labels/a.txt", "3 0.5 0.5 0.5 0.5", "no class 3"),
        ("labels/a.txt", "0 .5 .5 .5 .5 .1 .1 2 .2 .2 1", "give their kpt_shape"),
        ("data.yaml", "nc: 2", "no class 2"),
        ("data.yaml", "nc: 2\nnames: [a, b, c]", "3 names, but"),
        ("data.yaml", "val: images", "no list of classes"),
        ("data.yaml", "nc: 3\nval: gone.txt", "names gone.txt for val, which is not there"),
        ("data.yaml", "nc: 3\nval: [images, gone]", "names gone for val"),
        ("val.txt", "images/other.jpg", "nothing that .*val.txt lists"),
        ("val.txt", "", "nothing that .*val.txt lists"),
        ("train.txt", "images/a.jpg", "no one list of its val split"),
    ],
)
def test_a_faulty_yolo_folder_is_refused_by_cause(tmp_path, name, text, message):
    (yolo_folder(tmp_path) / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_dataset(tmp_path)


def test_a_folder_whose_labels_match_no_image_is_not_read_as_background(tmp_path):
    yolo_folder(tmp_path, texts={"other.txt": YOLO["a.txt"]})
    for path in (tmp_path, tmp_path / "images"):
        with pytest.raises(InputError, match=r"has a YOLO label file|no YOLO or VOC labels"):
            read_dataset(path)


def test_yolo_classes_without_names_count_from_zero(tmp_path):
    (yolo_folder(tmp_path, texts={"a.txt": "1 .5 .5 .5 .5\n2 .5 .5 .5 .5"}) / "data.yaml").unlink()
    assert read_dataset(tmp_path).category_ids(5) == [0, 1, 2, 3, 4]
    with pytest.raises(InputError, match="counted from 0"):
        read_dataset(tmp_path).category_ids(2)


@pytest.mark.parametrize(("field", "message"), [("names", "names"), ("path", "path"), ("val", "val")])
def test_an_alias_bomb_is_never_expanded(tmp_path, field, message):
    lines = ["a0: &a0 [x]", *(f"a{k + 1}: &a{k + 1} [{f'*a{k}, ' * 9}]" for k in range(30)), "names: [x]"]
    (tmp_path / "data.yaml").write_text("\n".join([*lines, f"{field}: *a30"]))
    with refused_cheaply(message):
        read_dataset(tmp_path / "data.yaml")


@pytest.mark.parametrize(("text", "message"), [("- " * 5000, "nested too deeply"), ("#" * 2**21, "1 MiB")], ids="ab")
def test_deep_or_long_yaml_is_refused(tmp_path, text, message):
    (tmp_path / "data.yaml").write_text(text)
    with refused_cheaply(message):
        read_dataset(tmp_path / "data.yaml")


@pytest.mark.parametrize(
    ("names", "ids"),
    [
        (["Sea_Lion", "cat", "no"], [90, 1, 4]),
        (["dog", "no", "cat", "sea-lion"], [-1, 4, 1, 90]),
        (["sea lion"], [90]),
        (["cat", "no", "seal"], [1, 4, 90]),
        (["Katze", "nein", "Seelöwe"], [1, 4, 90]),
    ],
)
def test_classes_match_by_name_and_else_by_order(tmp_path, names, ids):
    assert read_dataset(coco_file(tmp_path)).category_ids(len(names), names) == ids


def test_names_decide_without_any_labels_too(tmp_path):
    assert read_dataset(coco_file(tmp_path, lambda c: c.pop("annotations"))).category_ids(3, NAMES[::-1]) == [90, 4, 1]


def test_an_order_that_the_names_contradict_is_refused(tmp_path):
    with pytest.raises(InputError, match="no class 'sea lion'"):
        read_dataset(coco_file(tmp_path)).category_ids(3, ["no", "cat", "seal"])


def test_class_names_from_each_kind_of_file(tmp_path):
    assert read_class_names(coco_file(tmp_path), 3) == (NAMES, [1, 4, 90])
    texts = {"a.txt": "\ufeffcat \r\nno\r\nsea lion\r\n\r\n", "a.json": json.dumps(NAMES), "a.yml": f"names: {NAMES}"}
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.encode())
        assert read_class_names(tmp_path / name, 3) == (NAMES, None)
        with pytest.raises(InputError, match="4 classes"):
            read_class_names(tmp_path / name, 4)
    (tmp_path / "a.json").write_text(json.dumps(CLEAN["categories"]))
    with pytest.raises(InputError, match="list of class names"):
        read_class_names(tmp_path / "a.json", 3)


def test_features_for_some_images_need_their_names(tmp_path):
    dataset, plain = read_dataset(coco_file(tmp_path)), open_features(np.zeros((2, 1, 2, 2)), None)
    named = replace(plain, names=["val/empty.jpg", "val/a.jpg"], size=lambda _: (48, 32))
    assert [(sample.id, row) for sample, row in rows_in(dataset, named)] == [(7, 1), (9, 0)]
    for features, message in [
        (plain, "one row for each"),
        (replace(named, names=["x.jpg", "y.jpg"]), "none of the images"),
        (replace(named, size=lambda _: (64, 96)), r"a\.jpg is"),
    ]:
        with pytest.raises(InputError, match=message):
            rows_in(dataset, features)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def file_names(path, training=False):
    return [sample.name.rpartition("/")[2] for sample in read_dataset(path, training).samples]


@pytest.mark.parametrize("folder", ["images", "images/val"])
@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("val.txt", "./{folder}/{stem}.jpg"),
        ("autosplit_val.txt", "./{folder}/{stem}.jpg"),
        ("valid.txt", "data/{folder}/{stem}.jpg"),
        ("Validation.txt", "C:\\Users\\me\\set\\{folder}\\{stem}.JPG\r"),
        ("val2017.txt", "/content/renamed/{stem}.jpg"),
        ("val.txt", "{root}/{folder}/{stem}.jpg"),
        ("val_list.txt", "{folder}/{stem}.jpg labels/{stem}.txt"),
        ("ImageSets/Main/val.txt", "{stem}"),
    ],
)
def test_a_list_of_a_split_is_honoured_however_the_set_is_named(tmp_path, folder, name, line):
    yolo_folder(tmp_path, folder, folder.replace("images", "labels"))
    write(tmp_path, {name: "".join(line.format(root=tmp_path, folder=folder, stem=x) + "\n" for x in ("b", "empty"))})
    for data in (f"val: {folder}", f"train: {folder}\nval: {name}", f"path: /moved\nval: [{name}]", ""):
        write(tmp_path, {"data.yaml": f"names: {NAMES}\n{data}"})
        for place in ("", folder, folder.replace("images", "labels"), name, *["data.yaml"] * bool(data)):
            assert meaning(tmp_path / place) == {"b.jpg": MEANING["b.jpg"], "empty.jpg": []}, (data, place)


def test_lists_keep_training_and_validation_apart(tmp_path, capsys):
    lists = {"autosplit_train.txt": "./images/a.jpg", "autosplit_val.txt": "./images/b.jpg\n./images/gone.jpg"}
    write(yolo_folder(tmp_path), lists)
    for place in ("", "images"):
        assert [file_names(tmp_path / place, training) for training in (True, False)] == [["a.jpg"], ["b.jpg"]]
    assert "left out: 1, such as ./images/gone.jpg" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["a.jpg", "images/val/a.jpg", "/elsewhere/images/val/a.jpg"])
def test_a_list_does_not_narrow_another_split_with_the_same_file_names(tmp_path, line):
    for split in ("val", "test"):
        yolo_folder(tmp_path, f"images/{split}", f"labels/{split}")
    write(tmp_path, {"val.txt": line, "data.yaml": "nc: 3"})
    assert file_names(tmp_path / "images/test") == list(MEANING)
    assert list(sizes_in(read_dataset(tmp_path), tmp_path / "images/val")) == ["a.jpg"]
    assert read_dataset(tmp_path).image_folder == tmp_path / "images/val"


def test_a_label_file_is_not_taken_for_a_list(tmp_path):
    write_images(tmp_path, ["val_1.jpg", "train_1.jpg"])
    write(tmp_path, {"val_1.txt": "", "train_1.txt": YOLO["b.txt"], "val_2.txt": YOLO["b.txt"]})
    assert file_names(tmp_path) == ["train_1.jpg", "val_1.jpg"]


def test_darknet_and_cvat_exports(tmp_path):
    (yolo_folder(tmp_path, "obj_train_data", "obj_train_data") / "data.yaml").unlink()
    lines = [f"data/obj_train_data/{name}\n" for name in MEANING]
    data = "classes = 3\ntrain = data/train.txt\nnames = data/obj.names\nbackup = backup/\n"
    write(tmp_path, {"obj.data": data, "obj.names": "\n".join(NAMES), "train.txt": "".join(lines)})
    assert file_names(tmp_path) == file_names(tmp_path, training=True) == list(MEANING)
    write(tmp_path, {"obj.data": data + "valid = data/test.txt", "test.txt": lines[1], "train.txt": lines[0]})
    assert meaning(tmp_path) == meaning(tmp_path / "obj.data") == {"b.jpg": MEANING["b.jpg"]}


@pytest.mark.parametrize(
    ("place", "text"),
    [
        ("datasets/pets/pets.yml", "val: datasets/pets/images/val"),
        ("datasets/pets/data.yaml", "validation: D:\\work\\pets\\images\\val"),
        ("datasets/pets/data.yaml", "path: ../datasets/pets\nval: images/val\ntest:"),
        ("pets.yaml", "path: pets\nval: images/val"),
        ("cfg/pets.yaml", "path: datasets/pets\nval: images/val"),
        ("yolov5/data/pets.yaml", "path: ../datasets/pets\nval: images/val"),
    ],
)
def test_a_data_files_paths_may_start_from_another_folder(tmp_path, place, text):
    (yolo_folder(tmp_path / "datasets/pets", "images/val", "labels/val") / "data.yaml").unlink()
    assert meaning(write(tmp_path, {place: f"names: {NAMES}\n{text}"}) / place) == MEANING


def test_a_count_of_classes_without_names(tmp_path):
    dataset = read_dataset(write(yolo_folder(tmp_path), {"data.yaml": "nc: 4\nval: images"}))
    assert dataset.category_ids(4, list("wxyz")) == [0, 1, 2, 3]
    with pytest.raises(InputError, match="4 categories"):
        dataset.category_ids(5)
    assert meaning(write(tmp_path, {"data.yaml": "nc: 3\nval: images", "classes.txt": "\n".join(NAMES)})) == MEANING


@pytest.mark.parametrize(
    ("ending", "files", "note"),
    [
        (" 0.93", {}, "sixth column"),
        (" 17", {}, "sixth column"),
        ("\n{row}", {}, "repeated row"),
        ("", {"labels/lost.txt": "0 .5 .5 .5 .5"}, "lost.txt"),
        (" .1 .9 .9 .1", {"pose.yaml": "kpt_shape: [2, 2]\nnames: [cat, no, sea lion]"}, ""),
        (" .1 .9 2 -1 1.2 0", {"data.yaml": "kpt_shape: [2, 3]\nnames: [cat, no, sea lion]"}, ""),
        ("", {"yolo.yaml": "nc: 80\nkpt_shape: [17, 3]\nbackbone: []", "args.yaml": "{{"}, ""),
    ],
)
def test_yolo_rows_with_more_than_a_box(tmp_path, capsys, ending, files, note):
    texts = {x: "".join(f"{row}{ending.format(row=row)}\n" for row in text.splitlines()) for x, text in YOLO.items()}
    assert meaning(write(yolo_folder(tmp_path, texts=texts), files)) == meaning(tmp_path / "images") == MEANING
    complaint = capsys.readouterr().err
    assert note in complaint and bool(note) == bool(complaint)
    if "pose.yaml" in files:
        (tmp_path / "data.yaml").unlink()
        assert meaning(tmp_path) == meaning(tmp_path / "labels") == MEANING


def test_yolo_labels_follow_links_and_either_form_of_accent(tmp_path):
    write_images(tmp_path / "store/pictures", ["\u00e9.jpg"])
    write(tmp_path, {"store/texts/e\u0301.txt": YOLO["b.txt"]})
    for kind, target in (("images", "pictures"), ("labels", "texts")):
        (tmp_path / "set" / kind).mkdir(parents=True)
        (tmp_path / "set" / kind / "more").symlink_to(tmp_path / "store" / target)
    (sample,) = read_dataset(tmp_path / "set").samples
    assert (sample.name, sample.boxes) == ("more/\u00e9.jpg", MEANING["b.jpg"])


def outline_of(kind, x, y, width, height):
    corners = [x, y + 1, x + 2, y, x + width, y + height]
    pixels = np.zeros((64, 96), np.uint8, order="F")
    pixels[y : y + height, x : x + width] = 1
    ends = np.flatnonzero(np.diff(pixels.ravel("F"), prepend=0, append=2))
    runs = {"runs": np.diff(ends, prepend=0).tolist(), "packed": mask.encode(pixels)["counts"].decode()}
    return {"flat": corners, "parts": [corners[:4], corners[2:]]}.get(kind) or {"size": [64, 96], "counts": runs[kind]}


@pytest.mark.parametrize("box", [{}, {"bbox": None}, {"bbox": []}, {"bbox": [0, 0, 0, 0]}])
@pytest.mark.parametrize("kind", ["flat", "parts", "runs", "packed"])
def test_an_outline_stands_in_for_a_missing_box(tmp_path, kind, box):
    def change(coco):
        for entry in coco["annotations"]:
            entry |= {"segmentation": outline_of(kind, *entry.pop("bbox")), **box}

    assert meaning(coco_file(tmp_path, change)) == MEANING


@pytest.mark.parametrize("value", [None, lambda _: None, lambda _: 0])
def test_a_size_that_is_not_given_comes_from_the_image_or_the_cache(tmp_path, value):
    path = coco_file(tmp_path / "labels", each("images", width=value, height=value))
    assert {sample.size for sample, _ in rows_in(read_dataset(path), cached(MEANING))} == {(96, 64)}
    assert sizes_in(read_dataset(path), write_images(tmp_path / "far", MEANING)) == dict.fromkeys(MEANING, (96, 64))
    write_images(path.parent, MEANING)
    assert meaning(path) == MEANING


@pytest.mark.parametrize("within", ["", "images/"])
@pytest.mark.parametrize(
    "form",
    [
        "{}",
        "C:\\Users\\Zo\u00eb\\pics\\{}",
        "..\\images\\{}",
        "/home/me/images/{}",
        "./{}",
        "https://host.example/bucket/{}?signature=a/b",
        "/data/local-files/?d=pics%5C{}",
    ],
)
def test_names_from_another_machine_line_up_with_files_and_caches(tmp_path, form, within):
    here = {"a.jpg": "caf\u00e9 1.jpg", "b.jpg": "n\u0303.jpg", "empty.jpg": "c.JPG"}
    there = {"a.jpg": unicodedata.normalize("NFD", here["a.jpg"]), "b.jpg": "\u00f1.jpg", "empty.jpg": "c.jpg"}
    names = [within + name for name in here.values()]
    write_images(tmp_path, [*names, within + "other.jpg"])
    dataset = read_dataset(coco_file(tmp_path, each("images", file_name=lambda name: form.format(there[name]))))
    live = FeatureReader(patch_backbone()).open(Requirements(grid=(2, 2)), None, tmp_path, dataset)[0]
    for features in (live, cached(["other.jpg", *names[::-1]]), replace(plain_features(), folder=tmp_path)):
        rows = rows_in(dataset, features)
        assert [(sample.id, sample.name) for sample, _ in rows] == list(zip([7, 3, 9], names, strict=True))
        assert [(features.names or names)[row] for _, row in rows] == names


@pytest.mark.parametrize(
    ("labelled", "present", "expected"),
    [
        ("/x/one/a /x/two/a /x/two/b", "two/a one/a one/b", {7: 1, 3: 0}),
        ("/x/one/a /x/two/a /x/two/b", "y/one/a y/one/b", {7: 0}),
        ("a b c", "a other/b", {7: 0}),
        ("a A c", "x/A x/a", {7: 1, 3: 0}),
        ("val/a val/b val/c", "train/a train/b", "none of the images"),
        ("a b c", "one/a two/a", "could be one/a or two/a"),
        ("one/a two/a c", "a", "names one/a or two/a"),
    ],
)
def test_an_image_is_never_taken_for_its_namesake(tmp_path, labelled, present, expected):
    names = dict(zip(MEANING, labelled.split(), strict=True))
    dataset = read_dataset(coco_file(tmp_path, each("images", file_name=names.get)))
    if isinstance(expected, dict):
        assert {sample.id: row for sample, row in rows_in(dataset, cached(present.split()))} == expected
    else:
        with pytest.raises(InputError, match=expected):
            rows_in(dataset, cached(present.split()))


def test_absolute_paths_hold_until_another_folder_is_named(tmp_path):
    original, other = (write_images(tmp_path / name, MEANING) for name in ("original", "labels/other"))
    dataset = read_dataset(coco_file(other.parent, each("images", file_name=lambda name: str(original / name))))
    assert list(sizes_in(dataset, dataset.image_folder)) == [str(original / name) for name in MEANING]
    assert list(sizes_in(dataset, other)) == list(MEANING)


@pytest.mark.parametrize(
    ("name", "images"),
    [
        ("annotations/instances_val2017.json", "val2017"),
        ("annotations/instances_default.json", "images/default"),
        ("labels.json", "data"),
        ("result.json", "images"),
    ],
)
def test_coco_exports_by_their_folder(tmp_path, name, images):
    coco_file((tmp_path / name).parent, name=name.rpartition("/")[2])
    write_images(tmp_path / images, MEANING)
    assert meaning(tmp_path) == MEANING and read_dataset(tmp_path).image_folder == tmp_path / images


def rotated_set(folder, box):
    """Upright, the images are 96 x 64. The labels give that of empty.jpg, and the stored 64 x 96 of the others."""
    exif = Image.Exif()
    exif[0x0112] = 6
    write_images(folder, ["empty.jpg"])
    for name in ("a.jpg", "b.jpg"):
        Image.new("RGB", (64, 96)).save(folder / name, exif=exif)

    def change(coco):
        coco["annotations"] = [coco["annotations"][1], coco["annotations"][2] | {"bbox": box}]
        for image in coco["images"][:2]:
            image |= {"width": 64, "height": 96}

    return read_dataset(coco_file(folder, change))


@pytest.mark.parametrize(("box", "size"), [([48, 32, 48, 32], (96, 64)), ([32, 48, 32, 48], (64, 96))])
def test_the_boxes_show_whether_they_were_drawn_before_or_after_rotation(tmp_path, box, size):
    dataset = rotated_set(tmp_path, box)
    assert sizes_in(dataset, tmp_path) == {"a.jpg": size, "b.jpg": size, "empty.jpg": (96, 64)}
    assert [sample.size for sample, _ in rows_in(dataset, cached(["a.jpg"], size))] == [size]
    with pytest.raises(InputError, match="EXIF rotation; make the features again"):
        rows_in(dataset, cached(["a.jpg"], size[::-1]))


def test_a_rotation_is_named_where_no_image_can_settle_it(tmp_path):
    dataset = replace(rotated_set(tmp_path, [40, 32, 40, 32]), image_folder=tmp_path / "gone")
    assert {sample.size for sample, _ in rows_in(dataset, cached(MEANING))} == {(96, 64)}
    with pytest.raises(InputError, match=r"b\.jpg fit 96 x 64.*EXIF rotation; put the images in"):
        rows_in(dataset, plain_features())
    (tmp_path / "gone").symlink_to(tmp_path)
    assert {sample.size for sample, _ in rows_in(dataset, plain_features())} == {(96, 64)}


def test_one_stray_box_among_many_is_named_and_scored(tmp_path, capsys):
    stray = CLEAN["annotations"][0] | {"bbox": [200, 200, 5, 5]}
    path = coco_file(tmp_path, lambda coco: coco.update(annotations=[stray, *coco["annotations"] * 40]))
    assert len(meaning(path)["a.jpg"]) == 81 and "1 of 121 boxes" in capsys.readouterr().err


def voc_text(image, database="The VOC2007 Database", near=1, far=0, size=(96, 64), more=""):
    objects = [
        f"<object><name>{NAMES[k]}</name>{more}<part><name>ear</name><bndbox/></part><bndbox><xmin>{x + near}</xmin>"
        f"<xmax> {x + w + far} </xmax><ymin>{y + near}</ymin><ymax>{y + h + far}</ymax></bndbox></object>"
        for k, x, y, w, h, *_ in MEANING[image]
    ]
    return (
        f"<annotation><filename>old {image}</filename><source><database>{database}</database></source>"
        f"<size><width>{size[0]}</width><height>{size[1]}</height></size>{''.join(objects)}</annotation>"
    )


def voc_folder(root, images="", labels="", **form):
    write_images(root / images, MEANING)
    write(root / labels, {name.replace("jpg", "xml"): voc_text(name, **form) for name in MEANING})
    return root


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"database": "roboflow.com", "far": 1},
        {"database": "Unknown", "near": 0, "size": (0, 0)},
        {"database": "", "near": 0.0, "far": 0.0, "more": "<difficult>Unspecified</difficult>"},
    ],
)
@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("", ""),
        ("valid", "valid"),
        ("JPEGImages", "Annotations"),
        ("data", "labels"),
        ("images/val", "annotations/val"),
    ],
)
def test_voc_as_each_tool_writes_it(tmp_path, images, labels, form):
    assert meaning(voc_folder(tmp_path, images, labels, **form)) == meaning(tmp_path / labels) == MEANING
    assert read_dataset(tmp_path).image_folder == tmp_path / images


def test_the_voc_devkit_has_its_splits_in_lists(tmp_path):
    year = voc_folder(tmp_path / "VOCdevkit/VOC2007", "JPEGImages", "Annotations", more="<difficult>1</difficult>")
    lists = {"train.txt": "a\n", "val.txt": "b\nempty\n", "trainval.txt": "a\nb\nempty", "cat_val.txt": "b -1\n"}
    write(year / "ImageSets/Main", lists)
    write(year, {"labelmap.txt": "# label:color_rgb\nbackground:0,0,0::\n" + "".join(f"{x}:1,2,3::\n" for x in NAMES)})
    for path in (
        tmp_path,
        year.parent,
        year,
        year / "Annotations",
        year / "JPEGImages",
        year / "ImageSets/Main/val.txt",
    ):
        assert meaning(path) == {"b.jpg": [(1, 48, 32, 48, 32, 1536, True)], "empty.jpg": []}
    assert file_names(year, training=True) == file_names(year / "Annotations/a.xml") == ["a.jpg"]
    voc_folder(year.with_name("VOC2012"), "JPEGImages", "Annotations")
    with pytest.raises(InputError, match="several sets"):
        read_dataset(tmp_path)


def test_voc_needs_no_images_and_names_those_without_labels(tmp_path, capsys):
    write(tmp_path, {name.replace("jpg", "xml"): voc_text(name) for name in MEANING})
    assert meaning(tmp_path) == MEANING
    assert meaning(write_images(tmp_path, [*MEANING, "new.png"])) == MEANING and "new.png" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<!DOCTYPE a [<!ENTITY b "bb"><!ENTITY c "&b;&b;">]><annotation>&c;</annotation>', "entities"),
        ("<annotations><version>1.1</version></annotations>", "CVAT's own, is not supported"),
        (voc_text("b.jpg")[:-5], "line 1, column"),
        (voc_text("b.jpg").replace("ymin", "top"), "object 1 has no <bndbox/ymin>"),
        (voc_text("b.jpg", near=99), "back to"),
        (voc_text("b.jpg", far=np.inf), "float"),
    ],
    ids=range(6),
)
def test_a_faulty_voc_file_is_refused_by_cause(tmp_path, text, message):
    with refused_cheaply(rf"a\.xml.*{message}"):
        read_dataset(write(tmp_path, {"a.xml": text}))


def test_labelme_shapes_give_their_boxes(tmp_path):
    shapes = {
        "a": [("cat", "rectangle", [[72, 48], [24, 16]]), ("sea lion", "polygon", [[0, 0], [24, 3], [5, 16]])],
        "b": [("no", "circle", [[70, 40], [73, 44]]), ("nose", "point", [[1, 1]])],
        "empty": [],
    }
    for stem, own in shapes.items():
        own = [dict(zip(("label", "shape_type", "points"), shape, strict=True)) for shape in own]
        content = {
            "shapes": own,
            "imagePath": f"..\\{stem}.jpg",
            "imageWidth": 96,
            "imageHeight": 64,
            "imageData": None,
        }
        write(tmp_path, {f"{stem}.json": json.dumps(content)})
    assert meaning(write_images(tmp_path, MEANING)) == MEANING | {"b.jpg": [(1, 65, 35, 10, 10, 100, False)]}


def test_another_tools_json_is_called_unsupported(tmp_path):
    with pytest.raises(InputError, match=r"Label Studio.*not supported"):
        read_dataset(write(tmp_path, {"tasks.json": '[{"data": {"image": "a.jpg"}, "annotations": []}]'}))


@pytest.mark.slow
def test_the_aquarium_set_means_the_same_in_every_format(shared, tmp_path):
    coco = read_dataset(shared / "data/aquarium/valid")
    names = coco.names_of(coco.category_ids(7))
    texts = {"data.yaml": f"names: {names}\nval: images"}
    for sample in coco.samples:
        (width, height), stem, rows, objects = sample.size, sample.name.removesuffix(".jpg"), [], []
        for category, x, y, w, h, *_ in sample.boxes:
            rows.append(f"{category - 1} {(x + w / 2) / width} {(y + h / 2) / height} {w / width} {h / height}")
            corners = f"<xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax>"
            objects.append(f"<object><name>{names[category - 1]}</name><bndbox>{corners}</bndbox></object>")
        texts[f"labels/{stem}.txt"] = "\n".join(rows)
        texts[f"Annotations/{stem}.xml"] = f"<annotation>{''.join(objects)}</annotation>"
    (write(tmp_path, texts) / "images").symlink_to(coco.image_folder)
    expected = {sample.name: sample for sample in coco.samples}
    for dataset in map(read_dataset, (tmp_path, tmp_path / "Annotations")):
        ids = dataset.category_ids(7, names)
        assert sizes_in(dataset, dataset.image_folder) == sizes_in(coco, coco.image_folder)
        for sample in dataset.samples:
            boxes = [(ids.index(box.category) + 1, *box[1:5]) for box in sample.boxes]
            np.testing.assert_allclose(boxes, [box[:5] for box in expected[sample.name].boxes], atol=1e-6)
