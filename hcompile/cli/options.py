"""The parser, and the options that several commands share."""

import argparse
import difflib
import importlib
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import msgspec.inspect

from hcompile.cli.commands import SUMMARIES
from hcompile.errors import InputError
from hcompile.settings import Settings

DEFAULT_MODEL = "model.pt"
BACKBONE_HELP = "a Hugging Face model or a folder that holds one"
CLASSES_HELP = "class names: an annotation file, or one name a line"
MODEL_HELP = "a checkpoint or a compiled folder (default: the one in hcompile.toml, else model.pt)"
DATA_HELP = "a feature cache, or a .npy file [N, C, H, W]"
LABELS_HELP = "COCO JSON, a Roboflow export's folder, or a YOLO folder or data.yaml"
METAVARS: dict[type, str] = {
    msgspec.inspect.IntType: "N",
    msgspec.inspect.FloatType: "X",
    msgspec.inspect.StrType: "LIST",
    msgspec.inspect.TupleType: "HxW",
}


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

    def settings(self, *only: str) -> None:
        described = msgspec.inspect.type_info(Settings)
        assert isinstance(described, msgspec.inspect.StructType)
        for field in described.fields:
            if field.name in only or not only:
                assert isinstance(field.type, msgspec.inspect.Metadata)
                kind = getattr(field.type.type, "types", [field.type.type])[0]
                kind = kind.type if isinstance(kind, msgspec.inspect.Metadata) else kind
                metavar = "|".join(getattr(kind, "values", ())) or METAVARS.get(type(kind), "VALUE")
                default = "" if field.default is None else f" (default: {field.default})"
                help_text = (field.type.extra_json_schema or {})["description"] + default
                self.option(f"--{field.name.replace('_', '-')}", metavar, help_text)
                self.setting_names.append(field.name)

    def head(self, **each: Any) -> None:
        self.option("--calib", "DATA", f"calibration data: {DATA_HELP}, or images with --backbone", **each)
        self.option("--backbone", "NAME", BACKBONE_HELP)
        self.settings()

    def data(self, **each: Any) -> None:
        self.option("--annotations", "FILE", LABELS_HELP, **each)
        self.option("--features", "DATA", DATA_HELP, **each)
        self.option("--images", "FOLDER", "images for --backbone, or beside --features for pictures", **each)
        self.option("--limit", "N", "use only the first N images", type=int)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    return "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(word, sorted(known), 1))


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
