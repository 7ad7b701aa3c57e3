"""--target lava: a Python package that holds the head as stock Lava processes."""

from typing import Annotated, Literal

from msgspec import Meta, Struct


class Options(Struct, frozen=True, kw_only=True):
    time_steps: Annotated[
        Annotated[int, Meta(ge=1, le=2**18)] | None,
        Meta(description="Lava time steps an image; more need fewer cores (default: the fewest that fit a chip)"),
    ] = None
    spikes: Annotated[Literal["graded", "binary"], Meta(description="what Lava's connections carry")] = "graded"
