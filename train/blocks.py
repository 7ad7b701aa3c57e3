"""Which of a backbone's blocks a head reads."""

from dataclasses import replace

from hcompile.data.backbone import Backbone
from hcompile.data.features import Features
from hcompile.errors import InputError
from hcompile.heads.base import Layout
from hcompile.heads.models import module_of
from hcompile.provenance import LAST, format_blocks

USUAL_DEPTH = 12


def blocks_to_make(layout: Layout, backbone: Backbone, given: list[int] | None) -> list[int]:
    needed, depth = len(module_of(layout).BLOCKS), backbone.depth
    if needed > max(depth, 1):
        raise InputError(f"{layout.variant} reads {needed} blocks, and the backbone {backbone.name} gives {depth or 1}")
    if given and needed not in (0, len(given)):
        raise InputError(f"--blocks names {len(given)}, and {layout.variant} reads {needed}; leave it out")
    return given or default_blocks(layout, depth)


def with_blocks_of(layout: Layout, features: Features) -> Layout:
    """A plain array counts as one block."""
    count, needed = len(features.record.blocks) if features.record else 1, len(module_of(layout).BLOCKS)
    if count < needed:
        raise InputError(
            f"{layout.variant} reads {needed} blocks of the backbone, and {features.label} holds {count}; make a new "
            f"cache with `hcompile features --blocks {format_blocks(default_blocks(layout, USUAL_DEPTH))}`, or with "
            f"{needed} blocks spread alike if the backbone has not {USUAL_DEPTH}"
        )
    return replace(layout, blocks=count)


def blocks_read(layout: Layout, stacked: list[int]) -> list[int]:
    return [stacked[position] for position in module_of(layout).choose_blocks(len(stacked))]


def default_blocks(layout: Layout, depth: int) -> list[int]:
    """Where the head leaves it open, a middle block knows where an object ends, and the last knows what it is."""
    if module_of(layout).BLOCKS:
        return blocks_read(layout, [*range(depth - 1), LAST])
    return [depth // 2 - 1, LAST] if depth > 1 else [LAST]
