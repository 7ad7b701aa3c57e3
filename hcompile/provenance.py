"""Where a head came from. It goes from the feature cache into the checkpoint, the manifest and the report."""

from typing import Annotated

import msgspec
from msgspec import Meta

LAST = -1  # among blocks, the backbone's own output
SAME_PROBE = 0.01  # machines differ by a tenth of this at most, and backbones by far more

Number = Annotated[float, Meta(ge=-1e9, le=1e9)]
Block = Annotated[int, Meta(ge=LAST)]
GridName = Annotated[str, Meta(pattern=r"^[1-9]\d{0,2}x[1-9]\d{0,2}$")]


class BackboneRecord(msgspec.Struct, frozen=True, kw_only=True):
    """What made some features, and how the images were prepared for it. A cache of 0.1.0 knows only the first few."""

    name: str
    letterbox: str
    # Some of its features of a fixed picture, by grid, as "32x32". A name does not identify a backbone: every lambda
    # has the same one, and a folder's weights can change.
    probes: Annotated[dict[GridName, list[Number]], Meta(min_length=1)]
    loadable: bool  # by its name, unlike a callable
    input_size: tuple[int, int] | None = None  # width, height
    resize_filter: str = "bilinear"
    mean: list[Number] | None = None
    deviation: list[Number] | None = None
    # Whose outputs, counted from 0, are stacked along the channels.
    blocks: Annotated[list[Block], Meta(min_length=1, max_length=1000)] = msgspec.field(default_factory=lambda: [LAST])
    compiled: bool = False  # it ran in integers. The probes are the float backbone's all the same

    def matches(self, other: "BackboneRecord") -> bool:
        """Whether they make the same features of one image on one grid. Names decide only if no probes compare."""
        stated = [(getattr(self, x), getattr(other, x)) for x in ("resize_filter", "mean", "deviation", "blocks")]
        if any(ours and theirs and ours != theirs for ours, theirs in stated):
            return False
        probes = [(probe, other.probes[grid]) for grid, probe in self.probes.items() if grid in other.probes]
        return all(_is_close(*pair) for pair in probes) if probes else self.name == other.name

    def __str__(self) -> str:
        facts = {
            "input": self.input_size and "{} x {}".format(*self.input_size),
            "resize": self.resize_filter,
            "letterbox": self.letterbox,
            "mean": _numbers(self.mean),
            "deviation": _numbers(self.deviation),
            "blocks": format_blocks(self.blocks),
            "compiled": self.compiled and "to C",
        }
        return f"{self.name} ({', '.join(f'{name} {fact}' for name, fact in facts.items() if fact)})"


class TrainingImages(msgspec.Struct, frozen=True, kw_only=True):
    """The images that a head was trained or tuned on. Only a checkpoint holds the hashes, separated by spaces."""

    count: int
    digest: str  # of the fingerprints
    fingerprints: str = ""  # of their features
    files: str = ""  # the start of each file's SHA-256, where it was known


class Provenance(msgspec.Struct, frozen=True, kw_only=True):
    given: list[str] = []  # the settings that the user stated
    recorded: list[str] = []  # those that the checkpoint did
    from_data: list[str] = []  # those that the features did
    from_preset: list[str] = []  # those that a network's decoder brought; all others are assumed
    unused: list[str] = []  # those that do not apply to a network
    notes: list[str] = []  # choices made in reading the checkpoint, in words
    backbone: BackboneRecord | None = None
    training_images: TrainingImages | None = None
    largest_value: Annotated[float, Meta(ge=0)] | None = None  # of any feature or hidden value, on some of those

    def without_hashes(self) -> "Provenance":
        images = self.training_images
        return msgspec.structs.replace(
            self, training_images=images and TrainingImages(count=images.count, digest=images.digest)
        )


def format_blocks(blocks: list[int]) -> str:
    """As --blocks takes them."""
    return ",".join("last" if block == LAST else str(block) for block in blocks)


def _is_close(ours: list[float], theirs: list[float]) -> bool:
    gaps = (abs(a - b) for a, b in zip(ours, theirs, strict=True))
    return len(ours) == len(theirs) and sum(gaps) <= SAME_PROBE * sum(map(abs, ours))


def _numbers(values: list[float] | None) -> str:
    return " ".join(f"{value:.4g}" for value in values or ())
