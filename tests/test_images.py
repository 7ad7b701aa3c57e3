import struct
import zlib

import numpy as np
import pytest
from faults import refused_cheaply
from parity_cases import decoder_for
from PIL import Image
from scenery import write_images

from hcompile import InputError
from hcompile.data.drawing import draw_boxes
from hcompile.data.images import image_size, list_images, open_image
from hcompile.runtime.preprocess import letterboxed

pytestmark = pytest.mark.filterwarnings("error")

OTHERS = ["webp", "bmp", "avif", "jp2", "mpo", "tga", "qoi"]
BOX = np.array([0.25, 0.125, 0.75, 0.5])
# What a camera stores, given the upright picture, for each EXIF orientation.
STORED = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: np.transpose,
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).T,
    8: lambda x: np.rot90(x, -1),
}


def grey_box(width, height):
    pixels = np.zeros((height, width), np.uint8)
    x1, y1, x2, y2 = (BOX * [width, height, width, height]).round().astype(int)
    pixels[y1:y2, x1:x2] = 200
    return pixels


def assert_round_trip(path, size, letterbox="top-left"):
    """Finds the box in a backbone's input of 14-pixel patches, and decodes it as a perfect head's output."""
    image = open_image(path)
    assert image.size == image_size(path) == size
    red = np.asarray(letterboxed(image, (14 * 48, 14 * 32), letterbox), float)[..., 0]
    rows, columns = np.nonzero(red > 100)
    assert abs(np.median(red[rows, columns]) - 200) < 3
    corners = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) * 16 / 14
    cell = ((corners[:2] + corners[2:]) // 32).astype(int)
    classes = np.full((32 * 48, 1), -20, "f")
    classes[cell[1] * 48 + cell[0]] = 5
    logs = np.log(np.abs(corners - np.tile(16 * cell + 8, 2)), dtype="f") * np.ones((32 * 48, 1), "f")
    (found,) = decoder_for((32, 48), letterbox=letterbox)(classes, logs, np.zeros(32 * 48, "f"), *size)
    np.testing.assert_allclose(found[:4], BOX * (size * 2), atol=1 + 1.5 * max(size[0] / 672, size[1] / 448))


@pytest.mark.parametrize("letterbox", ["top-left", "center"])
@pytest.mark.parametrize("size", [(3775, 1571), (211, 640), (40, 24)])
def test_a_box_survives_the_letterbox(tmp_path, size, letterbox):
    Image.fromarray(grey_box(*size)).save(tmp_path / "a.jpg")
    assert_round_trip(tmp_path / "a.jpg", size, letterbox)


@pytest.mark.parametrize(
    ("mode", "name"),
    [("CMYK", "a.jpg"), ("RGBA", "a.png"), ("LA", "a.png"), ("P", "a.gif"), *(("RGB", f"a.{x}") for x in OTHERS)],
)
def test_every_colour_mode_gives_the_same_box(tmp_path, mode, name):
    Image.fromarray(grey_box(320, 200)).convert(mode).save(tmp_path / name)
    assert_round_trip(tmp_path / name, (320, 200))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path, name):
    Image.fromarray(grey_box(320, 200).astype(np.uint16) * 257).save(tmp_path / name)
    assert_round_trip(tmp_path / name, (320, 200))


def write_deep_colour(path, values):
    """Pillow cannot write 16-bit colour."""
    height, width, _ = values.shape
    if path.suffix == ".png":
        rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
        header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0)
        chunks = [header, b"IDAT" + zlib.compress(rows), b"IEND"]
        content = b"".join(struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
        return path.write_bytes(b"\x89PNG\r\n\x1a\n" + content)
    pixels, packed = values.astype("<u2").tobytes(), "zip" in path.name
    pixels = zlib.compress(pixels) if packed else pixels
    tags = {256: width, 257: height, 258: 16, 259: 8 if packed else 1, 262: 2, 273: 110, 277: 3, 279: len(pixels)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return path.write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + pixels)


@pytest.mark.parametrize("name", ["grey.png", "grey.tif", "grey.pgm", "colour.png", "colour.tif", "colour-zip.tif"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_white_is_that_of_the_bits_in_use(tmp_path, capsys, name, bits):
    values = np.random.default_rng(0).integers(0, 2**bits, (5, 7, 3 if "colour" in name else 1)).astype(np.uint16)
    if "colour" in name:
        write_deep_colour(tmp_path / name, values)
    else:
        Image.fromarray(values[..., 0]).save(tmp_path / name)
    assert np.abs(np.asarray(open_image(tmp_path / name)) - values / (2**bits - 1) * 255).max() < 1
    assert (f"{2**bits - 1} as white" in capsys.readouterr().err) == (bits < 16)


@pytest.mark.parametrize("shift", [2, 4, 6])
def test_eight_bits_that_were_shifted_to_fill_a_sensors_are_not_dark(tmp_path, shift):
    Image.fromarray(np.uint16([[0, 3, 255]]) << shift).save(tmp_path / "a.png")
    assert np.asarray(open_image(tmp_path / "a.png"))[0, :, 0].tolist() == [0, 3, 255]


def test_a_dark_image_that_was_widened_to_sixteen_bits_stays_dark(tmp_path):
    Image.fromarray(np.uint16([[0, 3, 15]]) * 257).save(tmp_path / "a.png")
    assert np.asarray(open_image(tmp_path / "a.png"))[0, :, 0].tolist() == [0, 3, 15]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp", "a.avif"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_rotation_is_applied_once(tmp_path, orientation, name):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(STORED[orientation](grey_box(320, 200))).convert("RGB").save(tmp_path / name, exif=exif)
    assert_round_trip(tmp_path / name, (320, 200))


def test_labels_drawn_on_the_stored_pixels_keep_them_unturned(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(grey_box(320, 200)).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(np.asarray(open_image(tmp_path / "a.png", (320, 200)))[..., 0], grey_box(320, 200))
    assert open_image(tmp_path / "a.png", (100, 160)).size == (200, 320)
    with pytest.raises(InputError, match="is labelled as 100 x 100"):
        open_image(tmp_path / "a.png", (100, 100))


def test_what_is_no_usable_image_is_named(tmp_path):
    whole = (write_images(tmp_path, ["whole.jpg"]) / "whole.jpg").read_bytes()
    Image.fromarray(np.ones((4, 4), np.float32)).save(tmp_path / "float.tif")
    Image.new("RGB", (4, 4)).save(tmp_path / "postscript.jpg", "EPS")
    for name, content in {"empty.jpg": b"", "cut.jpg": whole[: len(whole) // 2], "text.png": b"<html>"}.items():
        (tmp_path / name).write_bytes(content)
    for name in ("empty.jpg", "cut.jpg", "text.png", "float.tif", "missing.jpg"):
        with pytest.raises(InputError, match=name):
            open_image(tmp_path / name)
    with pytest.raises(InputError, match="cannot identify"):
        image_size(tmp_path / "postscript.jpg")


def test_a_small_file_that_claims_ten_billion_pixels_is_refused(tmp_path):
    Image.new("L", (1, 1)).save(tmp_path / "a.png")
    content = bytearray((tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", 100_000, 100_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with refused_cheaply("exceeds limit"):
        open_image(tmp_path / "a.png")


def test_listing_descends_and_skips_hidden_files(tmp_path):
    write_images(tmp_path, ["b.JPG", "a/é 1.png", "._b.JPG", ".cache/c.jpg"])
    (tmp_path / "notes.txt").touch()
    assert list_images(tmp_path) == ["a/é 1.png", "b.JPG"]


def test_a_box_is_drawn_at_its_edges_whatever_its_class_is_called():
    image = Image.new("RGB", (200, 200))
    draw_boxes(image, np.float32([[50, 60, 150, 180, 0.9, 0]]), ["two\nlines 猫\0"])
    lit = np.asarray(image).any(axis=2)
    assert lit[120, [50, 150]].all() and lit[[60, 180], 100].all() and not lit[:43].any()
    assert lit[44:60, 50].all() and not lit[62:179, 52:149].any()  # the label is above the box


def test_the_label_of_a_box_in_a_corner_stays_in_the_picture():
    image = Image.new("RGB", (200, 200))
    draw_boxes(image, np.float32([[190, 0, 199, 40, 0.9, 0]]), ["fish"])
    assert np.asarray(image)[0, 150:].any(axis=1).all() and np.asarray(image)[15, 150:].any()


@pytest.mark.parametrize("suffix", OTHERS)
def test_every_format_is_listed_and_a_damaged_file_of_it_is_named(tmp_path, suffix):
    (name,) = list_images(write_images(tmp_path, [f"a.{suffix}"]))
    whole = (tmp_path / name).read_bytes()
    for length in (20, len(whole) // 2):
        (tmp_path / name).write_bytes(whole[:length])
        with pytest.raises(InputError, match=name):
            open_image(tmp_path / name)


def test_unsupported_images_are_named(tmp_path, capsys):
    for name in ("a.HEIC", "b.dng"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=r"a\.HEIC.*convert them"):
        list_images(tmp_path)
    with pytest.raises(InputError, match="HEIC files are not supported"):
        open_image(tmp_path / "a.HEIC")
    assert list_images(write_images(tmp_path, ["c.jpg"])) == ["c.jpg"]
    assert "2 in an unsupported format, such as a.HEIC, b.dng" in capsys.readouterr().err


def test_listing_follows_links_to_each_folder_once(tmp_path, capsys):
    write_images(tmp_path, ["val/z/a.jpg", "store/b.jpg", "train/c.jpg"])
    links = {"val/more": "store", "val/again": "val/z", "val/up": "", "store/back": "val", "val/lost": "gone"}
    for link, target in (links | {"val/self": "val/self"}).items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert list_images(tmp_path / "val") == ["more/b.jpg", "z/a.jpg"]
    assert "lost leads nowhere" in capsys.readouterr().err
