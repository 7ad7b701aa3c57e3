"""Every command's options. Nothing heavy is imported here, so that --help is quick."""

import argparse
from typing import Any, NoReturn

import msgspec.inspect

from hcompile import __version__
from hcompile.errors import InputError
from hcompile.settings import Settings
from hcompile.targets import TARGETS

SUMMARIES = {
    "compile": "compile a trained head for a target; the default command",
    "verify": "compare the float, integer and emitted heads, and gate on the result",
    "inspect": "show a head's integer ops, widths, sizes and proven ranges",
    "features": "cache a backbone's features for a folder of images",
    "run": "detect with a compiled head: COCO results and pictures",
    "demo": "compile a shipped head to both targets, and print its parity table",
}
MODEL_HELP = "a checkpoint or a compiled folder (default: the one in hcompile.toml, else model.pt)"
DATA_HELP = "a feature cache, or a .npy file [N, C, H, W]"
LABELS_HELP = "COCO JSON, a Roboflow export's folder, or a YOLO folder or data.yaml"


class Parser(argparse.ArgumentParser):
    """Options left out stay out of the result, so that a configuration file and then the API can fill them in."""

    def __init__(self, command: str) -> None:
        others = "".join(f"\n  {name:10}{summary}" for name, summary in SUMMARIES.items())
        super().__init__(
            "hcompile" if command == "compile" else f"hcompile {command}",
            description=f"commands (each has its own --help):{others}" if command == "compile" else SUMMARIES[command],
            usage="hcompile [MODEL] --target TARGET [options]\n       hcompile COMMAND [options]"
            if command == "compile"
            else None,
            argument_default=argparse.SUPPRESS,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.options: dict[str, argparse.Action] = {}

    def option(self, name: str, metavar: str | None, help: str, **more: Any) -> None:
        flags = ["-o", name] if name == "--output" else [name]
        action = self.add_argument(*flags, help=help, **({"metavar": metavar} if metavar else {}), **more)
        self.options[action.dest] = action

    def settings(self, *only: str) -> None:
        described = msgspec.inspect.type_info(Settings)
        assert isinstance(described, msgspec.inspect.StructType)
        for field in described.fields:
            if field.name in only or not only:
                assert isinstance(field.type, msgspec.inspect.Metadata)
                kind = getattr(field.type.type, "types", [field.type.type])[0]
                metavar = "|".join(getattr(kind, "values", ["HxW" if field.name == "grid" else "N"]))
                default = "" if field.default is None else f" (default: {field.default})"
                help_text = (field.type.extra_json_schema or {})["description"] + default
                self.option(f"--{field.name.replace('_', '-')}", metavar, help_text)

    def head(self, **each: Any) -> None:
        self.option("--calib", "DATA", f"calibration data: {DATA_HELP}, or images with --backbone", **each)
        self.option("--backbone", "NAME", "a Hugging Face model or a folder that holds one")
        self.settings()

    def data(self, **each: Any) -> None:
        self.option("--annotations", "FILE", LABELS_HELP, **each)
        self.option("--features", "DATA", DATA_HELP, **each)
        self.option("--images", "FOLDER", "images for --backbone, or beside --features for pictures", **each)
        self.option("--limit", "N", "use only the first N images", type=int)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def make_parser(command: str) -> Parser:
    parser = Parser(command)
    classes_help = "class names: an annotation file, or one name a line"
    match command:
        case "compile":
            parser.add_argument("--version", action="version", version=f"hcompile {__version__}")
            parser.option("model", "MODEL", MODEL_HELP, nargs="?")
            parser.option("--target", "|".join(TARGETS), "what to emit")
            parser.option("--output", "DIR", "the folder to write (default: MODEL_TARGET)")
            parser.option("--classes", "FILE", classes_help)
            parser.head()
        case "verify":
            each = {"action": "append"}
            parser.epilog = "For several sets, repeat MODEL or any option that names a file, in the same order."
            parser.option("model", "MODEL", MODEL_HELP, nargs="*")
            parser.option("--output", "OUT", "the folder for the reports (default: parity)")
            parser.data(**each)
            parser.option("--heads", "LIST", f"which of float,integer,{','.join(TARGETS.values())} to run")
            parser.option("--target", "|".join(TARGETS), "short for --heads float,integer and this target's")
            parser.option("--max-drop", "SHARE", "of the float head's mAP (default: 1%%)")
            parser.option("--expect-map", "X", "fail unless the float head's mAP is about this", **each)
            parser.option("--checkpoint", "MODEL", "a compiled folder's checkpoint, if it has moved", **each)
            parser.option("--baseline", "FILE", "an earlier report.json to compare with")
            parser.option("--strict", None, "exit 1 on unproven too", action="store_true")
            parser.option("--stock-models", None, "run every image on Lava's stock process models", action="store_true")
            parser.option("--classes", "FILE", classes_help, **each)
            parser.head(**each)
        case "inspect":
            parser.option("model", "MODEL", MODEL_HELP, nargs="?")
            parser.head()
        case "features":
            parser.option("--images", "FOLDER", "the images")
            parser.add_argument("folder", metavar="FOLDER", nargs="?", help="the same as --images")
            parser.option("--backbone", "NAME", "a Hugging Face model or a folder that holds one")
            parser.option("--output", "CACHE", "the cache to make or to finish (default: features)")
            parser.option("--annotations", "FILE", f"use only the images in this: {LABELS_HELP}")
            parser.option("--limit", "N", "use only the first N images", type=int)
            parser.settings("grid", "letterbox")
        case "run":
            parser.option("folder", "DIR", "a compiled folder", nargs="?")
            parser.option("--output", "OUT", "the folder for results.json and pictures (default: detections)")
            parser.data()
            parser.option("--backbone", "NAME", "a Hugging Face model or a folder that holds one")
            parser.option("--draw-threshold", "X", "draw boxes that score this much (default: 0.3)", type=float)
        case "demo":
            parser.option("--output", "DIR", "keep what it makes in this folder")
    return parser
