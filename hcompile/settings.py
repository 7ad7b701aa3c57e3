"""What a state dict does not say about a head, and how to quantize it. The command's options are made from this."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Final, Literal, TypeVar, get_args, get_origin

import msgspec
from msgspec import Meta

from hcompile.errors import InputError, did_you_mean, refuse_unused
from hcompile.provenance import Provenance
from hcompile.targets import option_types

FRAME_LOGITS: Final = "cxcywh-logits"  # a box form: the logits of centre and size, as shares of the frame
MAX_GRID_SIDE = 512
DEFAULT_GRID = (40, 40)
ASSUMED = ("grid", "activation", "bands", "stride", "letterbox", "box_form", "box_units", "norm_eps")
DECODING = ("score_threshold", "max_candidates", "nms_iou", "max_detections")
HEAD_ONLY = ("activation", "bands", "norm_eps", "matrices", "decisions", "decision_threshold")
PREPROCESSING = ("image_size", "resize", "fill", "channel_order", "pixel_scale", "mean", "deviation")
NETWORK_ONLY = ("decoder", "anchors", "box_bins", *PREPROCESSING)

T = TypeVar("T", bound=msgspec.Struct)
Side = Annotated[int, Meta(ge=1, le=MAX_GRID_SIDE)]
ImageSide = Annotated[int, Meta(ge=1, le=4096)]
Letterbox = Literal["top-left", "center"]
Resize = Literal["letterbox", "stretch"]
ChannelOrder = Literal["rgb", "bgr"]


class _CommonSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    grid: Annotated[
        tuple[Side, Side] | None,
        Meta(description="feature rows x columns, as 32 or 32x48 (default: the data's, the checkpoint's, or 40)"),
    ] = None
    activation: Annotated[
        Literal["gelu", "relu", "none"] | None,
        Meta(description="what follows the hidden layer, or else the bottleneck; needed if there is either"),
    ] = None
    bands: Annotated[
        Annotated[int, Meta(ge=1, le=10)] | None,
        Meta(description="cofiber bands, for a head with neither norms nor scale_params to count them by"),
    ] = None
    channels: Annotated[
        Annotated[int, Meta(ge=1, lt=2**16)] | None,
        Meta(description="feature channels, for an nn.Module (default: the data's, or its first layer's)"),
    ] = None
    outputs: Annotated[
        str | None,
        Meta(description="a head's classes, boxes and centerness, as cls,reg,ctr; or the tensors that a network keeps"),
    ] = None
    norm_eps: Annotated[float, Meta(gt=0, le=1, description="LayerNorm's epsilon")] = 1e-5
    stride: Annotated[int, Meta(ge=1, le=1024, description="frame pixels between locations of the first band")] = 16
    letterbox: Annotated[Letterbox, Meta(description="where the image lies in the frame")] = "top-left"
    box_form: Annotated[
        Literal["logs", "distances", "cxcywh-logits"] | None,
        Meta(description="what the box outputs are (default: the checkpoint's, or what their last layer shows)"),
    ] = None
    box_units: Annotated[Literal["pixels", "strides"], Meta(description="what a box's distances count")] = "pixels"
    score_threshold: Annotated[float, Meta(ge=0, lt=1, description="keep scores above this")] = 0.05
    max_candidates: Annotated[int, Meta(ge=1, le=100_000, description="boxes that enter NMS")] = 1000
    nms_iou: Annotated[float, Meta(ge=0, le=1, description="NMS drops a box that overlaps by more than this")] = 0.5
    max_detections: Annotated[int, Meta(ge=1, le=100_000, description="boxes kept an image")] = 100
    weight_bits: Annotated[int, Meta(ge=2, le=8, description="2 (ternary) to 8; see --extra-bits")] = 8
    extra_bits: Annotated[
        Annotated[float, Meta(ge=0, le=5)] | None,
        Meta(
            description="the most bits a weight, on average, to add to the rows that matter most, given --calib; "
            "0 keeps every row at --weight-bits (default: 1 at 2 bits, 0.5 at 3, 0.25 at 4, else 0)"
        ),
    ] = None
    activation_bits: Annotated[
        Annotated[int, Meta(ge=2, le=16)] | None,
        Meta(description="2 to 16 (default: chosen from the calibration data, else 16 and wider inside)"),
    ] = None
    accumulator_bits: Annotated[
        Annotated[int, Meta(ge=16, le=31)] | None,
        Meta(description="prove every weighted sum within this width, and all else within it or 24 bits"),
    ] = None
    rounding: Annotated[
        Literal["gptq", "gpfq", "qronos", "nearest"], Meta(description="how weights are rounded, given --calib")
    ] = "gptq"
    fine_tune: Annotated[
        Annotated[int, Meta(ge=0, le=1_000_000)] | None,
        Meta(description="steps of distillation on --calib (default: 300 below 4-bit weights, else 0)"),
    ] = None
    matrices: Annotated[
        Literal["folded", "shared"],
        Meta(description="a matrix for each band, which is faster, or one for all, which is smaller"),
    ] = "folded"
    decisions: Annotated[
        Literal["logit", "score"] | None,
        Meta(description="emit a 0 or 1 for each class and location, from its logit alone or from its score"),
    ] = None
    decision_threshold: Annotated[float, Meta(ge=0.001, le=0.999, description="where --decisions fire")] = 0.3
    with_backbone: Annotated[
        bool, Meta(description="compile the backbone too, so that the model takes pixels; --calib must be images")
    ] = False
    decoder: Annotated[
        str | None,
        Meta(
            description="how a network's outputs become boxes: fcos, torchvision-fcos, retinanet, centernet, "
            "fastestdet, yolov5, yolov5-raw, yolov8, yolov8-raw, yolox, corners, or your own FILE.py:FUNCTION"
        ),
    ] = None
    anchors: Annotated[
        str | None,
        Meta(description="widths x heights for each level, finest first, as 10x13,16x30/30x61,62x45"),
    ] = None
    box_bins: Annotated[
        Annotated[int, Meta(ge=2, le=256)] | None,
        Meta(description="the bins of a box's side, for the decoder yolov8-raw (default: 16)"),
    ] = None
    image_size: Annotated[
        tuple[ImageSide, ImageSide] | None,
        Meta(description="rows x columns of a network's input, where the model leaves them open"),
    ] = None
    resize: Annotated[
        Resize | None, Meta(description="how an image is fitted to a network's input (default: stretch)")
    ] = None
    fill: Annotated[
        Annotated[int, Meta(ge=0, le=255)] | None, Meta(description="the grey of the letterbox's padding (default: 0)")
    ] = None
    channel_order: Annotated[ChannelOrder | None, Meta(description="of a network's input (default: rgb)")] = None
    pixel_scale: Annotated[
        Annotated[float, Meta(ge=1e-3, le=1e6)] | None,
        Meta(description="what pixels of 0 to 255 are divided by (default: 255)"),
    ] = None
    mean: Annotated[
        Annotated[list[Annotated[float, Meta(ge=-1e6, le=1e6)]], Meta(min_length=1, max_length=3)] | None,
        Meta(description="subtracted next: one number, or one for each channel of the input (default: 0)"),
    ] = None
    deviation: Annotated[
        Annotated[list[Annotated[float, Meta(ge=1e-6, le=1e6)]], Meta(min_length=1, max_length=3)] | None,
        Meta(description="divided by last, given as the mean is (default: 1)"),
    ] = None


_TARGET_FIELDS = [field for kind in option_types().values() for field in msgspec.structs.fields(kind)]
TARGET_OPTIONS = [field.name for field in _TARGET_FIELDS]
if TYPE_CHECKING:
    Settings = _CommonSettings
else:  # users give the targets' own options beside the others, and folders and reports store them so
    _fields = [(field.name, field.type, field.default) for field in _TARGET_FIELDS]
    Settings = msgspec.defstruct("Settings", _fields, bases=(_CommonSettings,), module=__name__, kw_only=True)


class Given(dict[str, Any]):
    """The settings that a user stated, checked and converted. `settings` has the defaults for the rest."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.function = values["decoder"] if callable(values.get("decoder")) else None
        if self.function:
            values = {**values, "decoder": getattr(self.function, "__qualname__", type(self.function).__name__)}
        self.settings = parse_settings(values)
        super().__init__({name: getattr(self.settings, name) for name in values if values[name] is not None})

    def refuse(self, names: Iterable[str], reason: str) -> None:
        for name in filter(self.__contains__, names):
            refuse_unused(name, reason)

    def check_targets(self, *targets: str) -> None:
        """A target's own options need that target."""
        kinds = option_types()
        used = {name for target in kinds.keys() & targets for name in kinds[target].__struct_fields__}
        for target, kind in kinds.items():
            self.refuse(sorted({*kind.__struct_fields__} - used), f"it is an option of the target {target}")


class Origin(msgspec.Struct, frozen=True):
    """The checkpoint that a head came from."""

    path: str
    sha256: str
    parameters: int
    nonzero: int


class RoundingCost(msgspec.Struct, frozen=True):
    """The root mean square error that one rounding alone causes, in the output that it harms most."""

    tensor: str
    option: str
    bits: int
    error: float


def parse_share(value: float | str, name: str) -> float:
    """1% or 0.01."""
    text = str(value).strip()
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = -1
    if not 0 <= share <= 1 or (share == 1 and not text.endswith("%")):
        raise InputError(f"{name} must be a percentage such as 1%, or a fraction below 1 such as 0.01, not {text!r}")
    return share


def parse_settings(given: Mapping[str, Any], source: str = "") -> Settings:
    """Check and convert settings that may be typed as text. None stands for a setting left out."""
    values = {name: value for name, value in given.items() if value is not None}
    for name, example in (("grid", "32 or 32x48"), ("image_size", "640 or 480x640")):
        if isinstance(size := values.get(name), int | str):
            if not (sides := re.fullmatch(r"\s*(\d+)\s*(?:[xX]\s*(\d+)\s*)?", str(size))):
                flag = f"{source and source + ': '}--{name.replace('_', '-')}"
                raise InputError(f"{flag} must look like {example}, not {size!r}")
            values[name] = (sides[1], sides[2] or sides[1])
    for name in values.keys() & {"mean", "deviation"}:
        values[name] = re.findall(r"[^\s,()\[\]]+", str(values[name]))
    return convert_options(values, Settings, source)


def convert_options(values: Mapping[str, Any], kind: type[T], source: str = "") -> T:
    """A fault is named as the command line spells its option."""
    fields, where = {field.name: field.type for field in msgspec.structs.fields(kind)}, source and f"{source}: "
    for name, value in values.items():
        if name not in fields:
            raise InputError(f"{where}there is no option {name}{did_you_mean(str(name), fields)}")
        try:
            msgspec.convert(value, fields[name], strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            choices = " or ".join(choices_of(fields[name]))
            rule = next((x.title for x in get_args(fields[name]) if isinstance(x, Meta)), None)
            wanted = (
                f"choose {choices}" if choices else rule or str(error).partition(" - at")[0].replace("`", "").lower()
            )
            raise InputError(f"{where}--{name.replace('_', '-')} cannot be {value!r}; {wanted}") from error
    return msgspec.convert(values, kind, strict=False)


def choices_of(hint: Any) -> list[str]:
    inner = get_args(hint)
    return list(inner) if get_origin(hint) is Literal else [choice for each in inner for choice in choices_of(each)]


def describe_settings(settings: Settings, provenance: Provenance | None) -> list[str]:
    """Lines that say where each setting came from, what made the features, and what the head was trained on."""
    provenance, defaults = provenance or Provenance(), Settings()
    values = {name: value for name, value in msgspec.structs.asdict(settings).items() if value is not None}
    values = {name: as_typed(value) for name, value in values.items() if name not in provenance.unused}
    groups: dict[str, Sequence[str]] = {
        "given": provenance.given,
        "from the features": provenance.from_data,
        "recorded": provenance.recorded,
        "from the decoder": provenance.from_preset,
        "assumed": (*ASSUMED, *PREPROCESSING),
        "decoding": DECODING,
        "options": [x for x in values if getattr(settings, x) != getattr(defaults, x) and x != "channels"],
    }
    lines = []
    for title, names in groups.items():  # a setting goes in the first group that has it
        if parts := [f"{name.replace('_', '-')} {values.pop(name)}" for name in names if name in values]:
            lines.append(f"{title}: {', '.join(parts)}")
    if "backbone" not in provenance.unused:
        lines.append(f"backbone: {provenance.backbone or 'not recorded, so no features can be checked against it'}")
    if images := provenance.training_images:
        lines.append(f"trained on: {images.count:,} images (digest {images.digest})")
    return [*lines, *(f"note: {note}" for note in provenance.notes)]


def as_typed(value: object) -> object:
    if isinstance(value, tuple):
        return "{}x{}".format(*value)
    if isinstance(value, list):
        return " ".join(map(str, map(as_typed, value)))
    return f"{value:g}" if isinstance(value, float) else "yes" if value is True else value
