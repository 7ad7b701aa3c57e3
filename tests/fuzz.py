"""Mutates valid files, and reports each way in which a reader fails with anything but an input error.

python tests/fuzz.py [--seconds 120] [READER ...]
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import resource
import shutil
import tempfile
import time
import traceback
import zipfile
from pathlib import Path

import msgspec
import numpy as np
import psutil
import safetensors.numpy
import torch
from faults import limited
from fuzz_onnx import mutated_model, read_and_compare
from modules import SlimFcos, ready
from PIL import Image
from random_graphs import random_graph
from reference import CHANNELS
from safetensors import safe_open

from hcompile import InputError
from hcompile.cli.commands import SUMMARIES
from hcompile.cli.config import configured
from hcompile.compiler.frontend.head import read_head
from hcompile.compiler.ir import interpreter, storage
from hcompile.compiler.ir.printer import format_graph
from hcompile.data.features import open_features
from hcompile.data.labels import read_dataset
from hcompile.files import read_versioned
from hcompile.outputs import check_replaceable
from hcompile.runtime.artifact import altered_files, read_artifact
from hcompile.runtime.preprocess import preprocess
from hcompile.verify.report import FORMAT_VERSION, Report

SAMPLES = Path(__file__).with_name("formats") / "v1"
VERSIONS = [SAMPLES.with_name(name) for name in ("v1", "v2", "v3")]
ODD = [0, 1, -1, 2, 3, 30, 513, 2**31, 2**63, -(2**63), 10**30, 10**400, 0.5, 1e308, float("nan"), True, None]
ODD += ["", "1", "a\0b", "\ud800", "../..", "/", "x" * 5000, [], {}, [[]], [0, 0], [1, 1, 1], {"a": 1}]
SLOW_SECONDS = 2


def slots(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from slots(tree[key])


def mutated_tree(tree, rng):
    tree = json.loads(json.dumps(tree))
    for _ in range(rng.choice([1, 1, 2, 4])):
        if not (places := list(slots(tree))):
            break
        (parent, key), (other, other_key) = rng.choice(places), rng.choice(places)
        nudged = parent[key] + rng.choice([-1, 1]) if isinstance(parent[key], int) else parent[key]
        parent[key] = json.loads(json.dumps(rng.choice([rng.choice(ODD), rng.choice(ODD), nudged, other[other_key]])))
        if rng.random() < 0.1:
            del parent[key]
    return tree


def mutated_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 2, 8])):
        at = rng.randrange(len(content) + 1)
        content[at : at + rng.choice([0, 1, 1, 1, 8])] = rng.choice([b"", b"9", rng.randbytes(1), rng.randbytes(1)])
    return bytes(content)


def mutated_json(path, rng):
    content = path.read_bytes()
    return (
        mutated_bytes(content, rng)
        if rng.random() < 0.2
        else json.dumps(mutated_tree(json.loads(content), rng)).encode()
    )


def graph(rng):
    path = Path(f"{rng.randrange(8)}.safetensors")
    if not path.exists():
        path.write_bytes(storage.to_bytes(random_graph(int(path.stem), ops=10)))
    if rng.random() < 0.3:
        content = mutated_bytes(path.read_bytes(), rng)
    else:
        with safe_open(path, "numpy") as file:
            header = mutated_tree(json.loads(file.metadata()["hcompile"]), rng)
        content = safetensors.numpy.save(safetensors.numpy.load_file(path), {"hcompile": json.dumps(header)})
    Path("graph").write_bytes(content)
    loaded = storage.load_graph(Path("graph"))  # and what is accepted must run
    format_graph(loaded)
    interpreter.run(loaded, np.ones((1, len(loaded.input.scale), *loaded.input.grid), np.float32))


def manifest(rng):
    name = rng.choice(["manifest.json"] * 9 + [".hcompile-files"])
    Path("head", name).write_bytes(mutated_json(SAMPLES / "head" / name, rng))
    if name != "manifest.json":
        return check_replaceable(Path("head"), "artifact")
    program = read_artifact(Path("head"))
    altered_files(Path("head"), program.manifest)
    outputs = interpreter.run(program.graph, np.ones((1, *program.feature_shape), np.float32))
    program.decoder()(*(each[0] for each in outputs), 640, 480)


def descriptions(rng):
    source = SAMPLES.with_name("v3") / "head"
    shutil.copytree(source, "network", dirs_exist_ok=True)
    Path("network/manifest.json").write_bytes(mutated_json(source / "manifest.json", rng))
    program = read_artifact(Path("network"))
    if steps := program.manifest.preprocessing:
        x = preprocess(Image.new("RGB", (9, 7)), msgspec.structs.asdict(steps))
        program.decoder().decode([each[0] for each in interpreter.run(program.graph, x[None])], (9, 7))


def cache(rng):
    shutil.copytree(SAMPLES / "cache", "cache", dirs_exist_ok=True)
    path = rng.choice(sorted(Path("cache").iterdir()))
    path.write_bytes(
        mutated_json(path, rng)
        if path.suffix == ".json"
        else mutated_bytes(path.read_bytes()[:130], rng) + path.read_bytes()[130:]
    )
    features = open_features(Path("cache"), None)
    for row in range(len(features)):
        assert features[row].shape[1:] == features.grid and min(features.size(row)) > 0


def config(rng):
    tree = {"model": "a.pt", "grid": [8, 8], "limit": 3, "verify": {"strict": True, "heads": ["float"], "calib": ["a"]}}
    tree = mutated_tree(rng.choice([tree, {"tool": {"hcompile": tree}}]), rng)
    with contextlib.suppress(TypeError, UnicodeError):  # TOML cannot hold every mutation
        content = msgspec.toml.encode(tree)
        name, other = rng.sample(["hcompile.toml", "pyproject.toml"], 2)
        Path(name).write_bytes(mutated_bytes(content, rng) if rng.random() < 0.3 else content)
        Path(other).unlink(missing_ok=True)
    configured(rng.choice(list(SUMMARIES)))


def labels(rng):
    coco = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 9, "height": 9}],
        "categories": [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 2, 2], "area": 4, "iscrowd": 0}],
    }
    name, tree = rng.choice([("a.json", coco), ("a.yaml", {"names": {"0": "a", "1": "b"}, "val": "v", "path": "."})])
    content = json.dumps(mutated_tree(tree, rng)).encode().replace(b'"/"', b'"none"').replace(b"../..", b"up")
    Path(name).write_bytes(mutated_bytes(content, rng) if rng.random() < 0.3 else content)
    read_dataset(Path(name)).category_ids(2, rng.choice([None, ["b", "a"], ["b", "c"]]))


def report(rng):
    Path("report.json").write_bytes(mutated_json(rng.choice(VERSIONS) / "report.json", rng))
    read_versioned(Path("report.json"), Report, FORMAT_VERSION)


def checkpoint(rng):
    source = rng.choice([SAMPLES / "program.pt", *(each / "model.pt" for each in VERSIONS)])
    content = torch.load(source)
    state, record = content["state_dict"], content["hcompile"]
    program, name, kind = record.pop("program", None), rng.choice(list(state)), rng.random()
    if kind < 0.3:
        x = state.pop(name)
        changed = [x[None], x.flatten()[1:], x.flatten()[:0], x.sum(), x * 1e30, x / 0, x * 0, x.long(), x > 0, 1, [x]]
        state[rng.choice([name] * 4 + [f"{name}_orig", f"a.{name}", 0])] = rng.choice(changed)
    elif kind < 0.85 and program:
        program = json.dumps(mutated_tree(json.loads(program[0]), rng)), program[1]
    elif kind < 0.85:
        record = mutated_tree(record, rng)
    torch.save({"state_dict": state, "hcompile": record | ({"program": program} if program else {})}, "model.pt")
    if kind >= 0.85:
        rezip("model.pt", "model.pt", "data.pkl", lambda pickled: mutated_bytes(pickled, rng))
    run_head_in("model.pt")


def exported(rng):
    if not Path("sound.pt2").exists():
        torch.export.save(torch.export.export(ready(SlimFcos, 4), (torch.zeros(1, CHANNELS, 8, 8),)), "sound.pt2")

    def mutated(content):
        tree = json.loads(content)
        # Most of a program is notes that nothing reads.
        part = rng.choice(tree["graph_module"]["graph"]["nodes"]) if "graph_module" in tree else tree
        part = part if rng.random() < 0.8 else tree
        part |= mutated_tree({key: value for key, value in part.items() if key != "metadata"}, rng)
        return json.dumps(tree).encode()

    rezip("sound.pt2", "model.pt2", rng.choice(["models/model.json"] * 4 + ["weights_config.json"]), mutated)
    if rng.random() < 0.1:
        Path("model.pt2").write_bytes(mutated_bytes(Path("model.pt2").read_bytes(), rng))
    run_head_in("model.pt2")


def rezip(source, destination, ending, change):
    with zipfile.ZipFile(source) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(destination, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, change(content) if name.endswith(ending) else content)


def run_head_in(path):
    head = read_head(path, {})
    graph = head.on_grid(head.settings.grid or (8, 8)).graph
    graph(np.ones((1, graph.input.channels, *graph.input.grid), np.float32))


def onnx(rng):
    content = mutated_model(Path("model.onnx"), rng)
    if rng.random() < 0.15:  # weights fill the middle
        content = mutated_bytes(content[:300], rng) + content[300:-60] + mutated_bytes(content[-60:], rng)
    read_and_compare(content)


READERS = {
    each.__name__: each
    for each in (graph, manifest, descriptions, cache, config, labels, report, checkpoint, exported, onnx)
}


def fuzz(name, seeds):
    """Works in the current folder. Returns how many files were accepted, and a report of each distinct fault."""
    shutil.copytree(SAMPLES / "head", "head", dirs_exist_ok=True)
    accepted, faults = 0, {}
    with limited(resource.RLIMIT_AS, psutil.Process().memory_info().vms + (1 << 30)):
        for seed in seeds:
            start = time.process_time()
            try:
                READERS[name](random.Random(seed))
                accepted += 1
            except InputError:
                pass
            except Exception as error:
                where = traceback.extract_tb(error.__traceback__)[-1]
                faults.setdefault((where.filename, where.lineno), f"seed {seed}: {traceback.format_exc(-3)}")
            if time.process_time() - start > SLOW_SECONDS:
                faults["slow"] = f"seed {seed} is slow"
    return accepted, list(faults.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("readers", nargs="*", default=list(READERS))
    parser.add_argument("--seconds", type=float, default=120, help="of processor time, for each reader")
    arguments, failed = parser.parse_args(), False
    for name in arguments.readers:
        end, tried = time.process_time() + arguments.seconds, itertools.count()
        seeds = itertools.takewhile(lambda _, end=end: time.process_time() < end, tried)
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            accepted, faults = fuzz(name, seeds)
        print(
            f"{name}: {next(tried) - 1:,} files, {accepted:,} accepted, {len(faults)} faults",
            *faults,
            sep="\n",
            flush=True,
        )
        failed |= bool(faults)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
