from typing import Any

import hcompile
from hcompile.cli.options import BACKBONE_HELP, LABELS_HELP, Parser
from hcompile.errors import InputError, refuse_unused
from hcompile.terminal import say


def add_blocks_and_views(parser: Parser, blocks: str, views: str) -> None:
    parser.option("--blocks", "LIST", f"the backbone's blocks to stack, from 0, as in 2,last (default: {blocks})")
    parser.option("--views", "N", f"each image itself, and N - 1 augmented copies (default: {views})", type=int)
    parser.option("--compiled", None, "compile the backbone to C first: quicker for many images", action="store_true")


def add_options(parser: Parser) -> None:
    parser.option("--images", "FOLDER", "the images")
    parser.add_argument("folder", metavar="FOLDER", nargs="?", help="the same as --images")
    parser.option("--backbone", "NAME", BACKBONE_HELP)
    parser.option("--output", "CACHE", "the cache to make or to finish (default: features)")
    parser.option("--annotations", "FILE", f"use only the images in this: {LABELS_HELP}")
    parser.option("--limit", "N", "use only the first N images", type=int)
    add_blocks_and_views(parser, "last", "1")
    parser.settings("grid", "letterbox")


def run(folder: str | None = None, images: str | None = None, output: str = "features", **options: Any) -> int:
    if not (folder or images or options.get("annotations")):
        raise InputError("give a folder of images (see hcompile features --help)")
    if folder and images not in (None, folder):
        refuse_unused("images", f"the folder {folder} is given too")

    from hcompile.runtime import shards

    with shards.sharing():
        computed = hcompile.extract_features(folder or images, output=output, progress=True, **options)
        if shards.is_first():
            say(f"The cache {output} is complete; {computed} of its images were new.")
    return 0
