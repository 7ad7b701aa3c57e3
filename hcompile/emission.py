"""The compiler's last stage: a target's files, and all that stands beside them in a compiled folder."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hcompile import __version__
from hcompile.compiler.ir import storage
from hcompile.errors import InputError
from hcompile.files import sha256, write_json
from hcompile.outputs import files_in, replacing_folder
from hcompile.runtime import decode
from hcompile.runtime.artifact import CLASSES, GRAPH, KIND, MANIFEST, OWN_DECODER, Program
from hcompile.settings import Settings
from hcompile.targets import get_target, is_exact, options_of
from hcompile.targets.support import UnsupportedOp, supported_graph


def emit(program: Program, target: str, folder: Path) -> Program:
    with advising_head_alone(program.manifest.settings):
        graph = supported_graph(target, program.graph) if is_exact(target) else program.fake_quantized
    if not is_exact(target) and program.manifest.settings.decisions:
        raise InputError(f"{target} does not support --decisions; choose an exact target, such as onnx-int8")
    if graph is None:
        checkpoint = program.manifest.checkpoint.path
        raise InputError(f"{target} cannot be made from a compiled folder; name its checkpoint, {checkpoint}")
    with replacing_folder(folder, KIND) as draft:
        options = options_of(target, program.manifest.settings)
        get_target(target).emit(graph, program.detector, options, draft)
        (draft / GRAPH).write_bytes(storage.to_bytes(program.graph))
        _write_scripts(program, draft)
        write_json(draft / CLASSES, program.class_names)
        files = {name: sha256(draft / name) for name in files_in(draft)}
        program = program.with_manifest(hcompile_version=__version__, target=target, files=files)
        write_json(draft / MANIFEST, program.manifest)
    return program


@contextmanager
def advising_head_alone(settings: Settings) -> Iterator[None]:
    try:
        yield
    except UnsupportedOp as error:
        advice = ". The head alone compiles: name its checkpoint, and leave out --with-backbone"
        raise UnsupportedOp(f"{error}{advice * settings.with_backbone}") from error


def _write_scripts(program: Program, folder: Path) -> None:
    """Copies of hcompile's own modules, which find each other in the folder."""
    manifest, modules = program.manifest, ["decode"]
    if program.function_file:
        shutil.copyfile(program.function_file, folder / OWN_DECODER)
    is_decoded = manifest.bands or (manifest.decoding and (manifest.decoding.fields or program.function_file))
    if manifest.preprocessing:
        modules += ["preprocess", "detect"] if is_decoded else ["preprocess"]
    for name in (f"{module}.py" for module in modules):
        source = Path(decode.__file__).with_name(name).read_bytes()
        (folder / name).write_bytes(source.replace(b"from hcompile.runtime.", b"from "))
