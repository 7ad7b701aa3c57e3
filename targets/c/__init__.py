"""--target c: C99 with no dependencies and no heap, built by the system's compiler."""

from typing import Annotated

from msgspec import Meta, Struct


class Options(Struct, frozen=True, kw_only=True):
    prefix: Annotated[
        str,
        Meta(
            pattern=r"(?ai)^[a-z]\w{0,39}$(?!\n)",
            title="use a letter, then up to 39 letters, digits and underscores",
            description="what the C names begin with, so that two heads link into one program",
        ),
    ] = "head"
