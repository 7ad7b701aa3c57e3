"""From an image file to a model's input. Needs only numpy and Pillow."""

import re
import struct
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageOps

from hcompile.runtime.decode import placement

# Pillow goes by content, not by suffix, and hands some other formats to outside programs.
FORMATS = {
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "PNG": ".png .apng",
    "AVIF": ".avif",
    "BMP": ".bmp",
    "GIF": ".gif",
    "JPEG2000": ".jp2 .j2k .jpf .jpx",
    "PPM": ".ppm .pgm .pbm .pnm",
    "QOI": ".qoi",
    "TIFF": ".tif .tiff",
    "WEBP": ".webp",
    "TGA": ".tga",
}
FAULTS = (
    OSError,
    ValueError,
    EOFError,
    Image.DecompressionBombError,
    SyntaxError,
    RuntimeError,
    IndexError,
    struct.error,
)
UNSUPPORTED = re.compile(
    r"(?i)\.(hei[cf]s?|hif|jx[lr]|dng|cr[23w]|n(ef|rw)|arw|orf|raf|rw2|pef|srw|raw|psd|xcf|svg|eps|ico|dib|dds|pcx|sgi"
    r"|exr|hdr|pfm|dcm|dicom|fits?|nii|svs|ndpi|czi)$"
)
EXIF_ORIENTATION = 0x0112
SENSOR_BITS = (8, 10, 12, 14, 16)

Size = tuple[int, int]  # width, height


def same_shape(a: Size, b: Size) -> bool:
    """Whether one could be the other, resized."""
    return abs(a[0] * b[1] - a[1] * b[0]) <= 1.5 * max(*a, *b) + 0.005 * a[0] * b[1]


@contextmanager
def stored_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of odd EXIF tags, palettes with alpha and large sizes: none is a fault
        if UNSUPPORTED.search(path.name):
            raise ValueError(f"{path.suffix} files are not supported; convert it to JPEG or PNG")
        with Image.open(path, formats=list(FORMATS)) as image:
            yield image


def read_image(path: Path, warn: Callable[[str], None], labelled_size: Size | None = None) -> Image.Image:
    """Upright and in RGB, unless its labels were evidently drawn on it as it is stored."""
    with stored_image(path) as stored:
        layout = str(stored.tile[0].args) if stored.tile else ""
        deep_colour = stored.mode in ("RGB", "RGBA") and re.search(r";16[BLN]|, 65535", layout)
        image = ImageOps.exif_transpose(stored)
        if labelled_size and not same_shape(image.size, labelled_size):
            if not same_shape(stored.size, labelled_size):
                width, height = labelled_size
                raise ValueError(f"it is {image.width} x {image.height}, but is labelled as {width} x {height}")
            warn(f"images in {path.parent} whose labels give their size before EXIF rotation stay unrotated")
            image = stored
        if image.mode[0] in "IF":  # converting would clip these at 255
            return _to_eight_bits(np.asarray(image), path, warn)
        if deep_colour and (high := np.asarray(image)[..., :3]).max() < 64:
            values = high.astype(np.uint16) << 8 | _low_bytes(path, upright=image is not stored)
            return _to_eight_bits(values, path, warn)
        return image.convert("RGB")


def _to_eight_bits(values: np.ndarray, path: Path, warn: Callable[[str], None]) -> Image.Image:
    """Cameras put 10, 12 or 14 bits in a 16-bit file, and seldom say so."""
    if values.dtype.kind == "f" or values.min() < 0 or values.max() > 65535:
        raise ValueError("it has signed or 32-bit pixels, whose white is unknown; save it with 8 or 16 bits")
    # Bits that were moved to the top leave gaps between the values. Such an image is merely dark.
    step = np.gcd.reduce(values, axis=None).item()
    widened = step % 257 == 0 or step % 256 == 0 or (step % 16 == 0 and values.max() // step > 255)
    bits = 16 if widened else next(bits for bits in SENSOR_BITS if int(values.max()) < 2**bits)
    if bits < 16:
        warn(f"16-bit images in {path.parent} that use only {bits} bits are read with {2**bits - 1} as white")
    return Image.fromarray((values >> bits - 8).astype(np.uint8)).convert("RGB")


def _low_bytes(path: Path, upright: bool) -> np.ndarray:
    """Of 16-bit colour, Pillow keeps the high bytes. Told the other byte order, it keeps the low ones."""
    swapped = {f"{mode};16{a}": f"{mode};16{b}" for mode in ("RGB", "RGBA", "RGBX") for a, b in ("BL", "LB", "NB")}
    with stored_image(path) as image:
        for at, tile in enumerate(image.tile):
            mode, *rest = tile.args if isinstance(tile.args, tuple) else [tile.args]
            if mode not in swapped:
                raise ValueError("it uses only the low part of its 16 bits; save it as a grey or RGB PNG")
            image.tile[at] = tile._replace(args=(swapped[mode], *rest) if rest else swapped[mode])
        return np.asarray(ImageOps.exif_transpose(image) if upright else image)[..., :3]


def letterboxed(image: Image.Image, frame: Size, letterbox: str, fill: int = 0) -> Image.Image:
    scale, left, top = placement(*image.size, frame, letterbox)
    corner, size, region = (0, 0), np.maximum(1, np.rint(np.multiply(image.size, scale))), None
    if letterbox == "center":
        # Whole pixels of the frame, filled from the region that lies under them, so that nothing shifts or stretches.
        corner = np.minimum(np.ceil(np.round([left, top], 6)), (np.array(frame) - 1) // 2)
        size, margin = frame - 2 * corner, np.maximum(corner - [left, top], 0) / scale
        region = (*margin, *(image.size - margin))
    canvas = Image.new("RGB", frame, (fill,) * 3)
    resized = image.resize((int(size[0]), int(size[1])), Image.Resampling.BILINEAR, region)
    canvas.paste(resized, (int(corner[0]), int(corner[1])))
    return canvas


def preprocess(image: Image.Image, steps: Mapping[str, Any]) -> np.ndarray:
    """An RGB image as the model takes it, without the batch axis. `steps` is the manifest's `preprocessing`."""
    frame = steps["size"][0], steps["size"][1]
    if steps["resize"] == "stretch":
        image = image.resize(frame, Image.Resampling.BILINEAR)
    else:
        image = letterboxed(image, frame, steps["letterbox"], steps["fill"])
    values = np.atleast_3d(np.asarray(image.convert("L") if steps["channel_order"] == "grey" else image))
    values = values[..., ::-1] if steps["channel_order"] == "bgr" else values
    if steps["dtype"] != "uint8":
        scale, mean, deviation = (np.asarray(steps[name], np.float32) for name in ("pixel_scale", "mean", "deviation"))
        values = (values / scale - mean) / deviation
    return np.array(values.transpose(2, 0, 1) if steps["channels_first"] else values, steps["dtype"], order="C")
