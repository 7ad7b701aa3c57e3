"""Where a head came from. It goes from the feature cache into the checkpoint, the manifest and the report."""

import msgspec


class BackboneRecord(msgspec.Struct, frozen=True, kw_only=True):
    """What made some features, and how the images were prepared for it. A cache of 0.1.0 knows only the first few."""

    name: str
    letterbox: str
    # Some of its features of a fixed picture, by grid, as "32x32". A name does not identify a backbone: every lambda
    # has the same one, and a folder's weights can change.
    probes: dict[str, list[float]]
    loadable: bool | None = None  # by its name, unlike a callable
    input_size: tuple[int, int] | None = None  # width, height
    resize_filter: str = "bilinear"
    mean: list[float] | None = None
    deviation: list[float] | None = None
    blocks: list[int] = msgspec.field(default_factory=lambda: [-1])  # whose outputs are the features; -1 is the last

    def __str__(self) -> str:
        facts = {
            "input": self.input_size and "{} x {}".format(*self.input_size),
            "resize": self.resize_filter,
            "letterbox": self.letterbox,
            "mean": _numbers(self.mean),
            "deviation": _numbers(self.deviation),
            "blocks": "last" if self.blocks == [-1] else _numbers(self.blocks),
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
    from_data: list[str] = []  # those that the features did; all others are assumed
    notes: list[str] = []  # choices made in reading the checkpoint, in words
    backbone: BackboneRecord | None = None
    training_images: TrainingImages | None = None

    def without_hashes(self) -> "Provenance":
        images = self.training_images
        return msgspec.structs.replace(
            self, training_images=images and TrainingImages(count=images.count, digest=images.digest)
        )


def _numbers(values: list[float] | list[int] | None) -> str:
    return " ".join(f"{value:.4g}" for value in values or ())
