import copy
import json
from dataclasses import replace

import numpy as np
import pytest
from faults import refused_cheaply
from scenery import write_images

from hcompile import InputError
from hcompile.data.features import open_features
from hcompile.data.labels import read_class_names, read_dataset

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


def meaning(path):
    dataset = read_dataset(path)
    ids = dataset.category_ids(3)
    assert [dataset.categories[id_] for id_ in ids] == NAMES
    assert {sample.size for sample in dataset.samples} == {(96, 64)}
    return {each.name: [(ids.index(box.category), *box[1:]) for box in each.boxes] for each in dataset.samples}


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
        (each("images", width=None), "width"),
        (each("images", height=lambda _: 0), "height"),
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
        read_dataset(coco_file(tmp_path, change))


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
    with pytest.raises(InputError, match="no one val split"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("splits", [("obj_Train_data", "obj_valid_data"), ("data/train", "data/val")])
def test_splits_under_other_names_are_not_merged_either(tmp_path, splits):
    for split in splits:
        yolo_folder(tmp_path, split, split)
    with pytest.raises(InputError, match="several splits"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(("named", "read"), [("images/test", "test"), ("[images/test]", "test"), ("/elsewhere", "val")])
def test_the_data_file_comes_before_a_folders_name(tmp_path, named, read):
    for split in ("train", "val", "test"):
        yolo_folder(tmp_path, f"images/{split}", f"labels/{split}")
    (tmp_path / "data.yaml").write_text(f"names: [a, b, c]\ntrain: [images/train, images/val]\nval: {named}")
    assert read_dataset(tmp_path).image_folder.name == read
    with pytest.raises(InputError, match="one train folder"):
        read_dataset(tmp_path, training=True)


@pytest.mark.parametrize(("name", "words"), [("data.yaml", "data.yaml: no such file"), ("a.xml", "not COCO JSON")])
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
        ("labels/a.txt", "0 0.5 0.5 0.5 0.5 0.9", "line 1"),
        ("labels/a.txt", "0 nan 0.5 0.5 0.5", "line 1"),
        ("labels/a.txt", "3 0.5 0.5 0.5 0.5", "no class 3"),
        ("labels/lost.txt", "", r"lost\.txt labels an image that is not in"),
        ("data.yaml", "names: [a, b, c]\nkpt_shape: [1, 2]", "keypoints"),
        ("data.yaml", "nc: 3", "names"),
    ],
)
def test_a_faulty_yolo_folder_is_refused_by_cause(tmp_path, name, text, message):
    (yolo_folder(tmp_path) / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_dataset(tmp_path)


def test_a_folder_whose_labels_match_no_image_is_not_read_as_background(tmp_path):
    with pytest.raises(InputError, match="neither COCO annotations nor YOLO labels"):
        read_dataset(yolo_folder(tmp_path, "more/images", "more/labels"))


def test_yolo_classes_without_names_count_from_zero(tmp_path):
    (yolo_folder(tmp_path, texts={"a.txt": "1 .5 .5 .5 .5\n2 .5 .5 .5 .5"}) / "data.yaml").unlink()
    assert read_dataset(tmp_path).category_ids(5) == [0, 1, 2, 3, 4]
    with pytest.raises(InputError, match="counted from 0"):
        read_dataset(tmp_path).category_ids(2)


@pytest.mark.parametrize(("field", "message"), [("names", "names"), ("path", "path"), ("val", "one val folder")])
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
    assert [(sample.id, row) for sample, row in dataset.rows_in(named)] == [(7, 1), (9, 0)]
    for features, message in [
        (plain, "one row for each"),
        (replace(named, names=["x.jpg", "y.jpg"]), "none of the images"),
        (replace(named, size=lambda _: (64, 96)), r"a\.jpg is"),
    ]:
        with pytest.raises(InputError, match=message):
            dataset.rows_in(features)
