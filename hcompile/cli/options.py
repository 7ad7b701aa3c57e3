"""The parser, and the options that several commands share."""

import argparse
import importlib
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, get_args

import msgspec

from hcompile.cli.commands import SUMMARIES
from hcompile.errors import InputError
from hcompile.settings import Settings, choices_of

DEFAULT_MODEL = "model.pt"
BACKBONE_HELP = "a model of Hugging Face or timm, its folder, or a .pt2 file (default: the recorded one)"
CLASSES_HELP = "class names: an annotation file, or one name a line"
MODEL_HELP = (
    "a checkpoint, a .pt2 or .onnx file, or a compiled folder (default: the one in hcompile.toml, else model.pt)"
)
CHECKPOINT_HELP = f"a checkpoint (default: the one in hcompile.toml, else {DEFAULT_MODEL})"
DATA_HELP = "a feature cache, or a .npy file of the model's input (.npz for several)"
LABELS_HELP = "COCO JSON, YOLO or Pascal VOC labels, or an export's folder"
METAVARS = {"grid": "HxW", "outputs": "LIST", "weight_decay": "X", "memory": "MB", "device": "NAME", "prefix": "NAME"}
METAVARS |= {"image_size": "HxW", "decoder": "NAME", "extra_bits": "X", "pixel_scale": "X"}
METAVARS |= dict.fromkeys(("anchors", "mean", "deviation"), "LIST")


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
        self.setting_names: list[str] = []  # of the options, those that are fields of Settings

    def option(self, name: str, metavar: str | None, help: str, **more: Any) -> None:
        flags = ["-o", name] if name == "--output" else [name]
        if metavar:
            more["metavar"] = metavar
        action = self.add_argument(*flags, help=help, **more)
        self.options[action.dest] = action

    def fields(self, kind: type[msgspec.Struct], *only: str) -> list[str]:
        """An option for each field, from its type, description and default."""
        chosen = [field for field in msgspec.structs.fields(kind) if field.name in only or not only]
        for field in chosen:
            flag, (hint, *_, meta) = f"--{field.name.replace('_', '-')}", get_args(field.type)
            if hint is bool:
                self.option(flag, None, meta.description, action="store_true")
                continue
            metavar = "|".join(choices_of(hint)) or METAVARS.get(field.name, "X" if hint is float else "N")
            default = "" if field.default is None or "default:" in meta.description else f" (default: {field.default})"
            self.option(flag, metavar, meta.description + default)
        return [field.name for field in chosen]

    def settings(self, *only: str) -> None:
        self.setting_names += self.fields(Settings, *only)

    def head(self, **each: Any) -> None:
        self.option("--calib", "DATA", f"calibration data: {DATA_HELP}, or a folder of images", **each)
        self.option("--backbone", "NAME", BACKBONE_HELP)
        self.settings()

    def data(self, **each: Any) -> None:
        self.option("--annotations", "FILE", LABELS_HELP, **each)
        self.option("--features", "DATA", DATA_HELP, **each)
        self.option(
            "--images", "FOLDER", "images for the model or its backbone, or beside --features for pictures", **each
        )
        self.option("--limit", "N", "use only the first N images", type=int)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def get_command(name: str) -> ModuleType:
    return importlib.import_module(f"hcompile.cli.commands.{name}")


def make_parser(command: str) -> Parser:
    parser = Parser(command)
    get_command(command).add_options(parser)
    return parser


def model_or_default(named: str | None) -> str:
    if named is None and not Path(DEFAULT_MODEL).exists():
        raise InputError(f"there is no {DEFAULT_MODEL} here; name a checkpoint, or set `model` in hcompile.toml")
    return named or DEFAULT_MODEL
