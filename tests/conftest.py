import os
from pathlib import Path

import backbone_cases
import numpy as np
import pytest
import torch
from detectors import write_sets
from marks import need
from reference import features_like_a_backbone, make_state
from synthetic import write_labelled

import hcompile
from hcompile import cli


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Layers draw their weights from torch's own generator, which would depend on the process and on earlier tests."""
    torch.manual_seed(0)


pytest_collectstart = pytest_runtest_setup  # some are made as a file is imported


@pytest.fixture(scope="session")
def shared():
    """The folder of real heads and images."""
    if not os.environ.get("HCOMPILE_DATA"):
        pytest.skip("HCOMPILE_DATA is not set")
    folder = Path(os.environ["HCOMPILE_DATA"]).resolve()
    for needed in ("heads/small/box32.pt", "heads/expected/small/features.npy", "data/coco/instances_val.json"):
        assert (folder / needed).is_file(), f"HCOMPILE_DATA is set, but has no {needed}"
    return folder


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs the command line in an empty folder, and returns its status, output and error output."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        status = cli.run([str(each) for each in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with a small box32 `model.pt`, `calib.npy`, `features.npy`, and the calibrated ONNX artifact `onnx`."""
    folder = tmp_path_factory.mktemp("tiny")
    torch.save(make_state("box32"), folder / "model.pt")
    np.save(folder / "calib.npy", features_like_a_backbone(12, seed=1))
    np.save(folder / "features.npy", features_like_a_backbone(20, seed=2))
    hcompile.compile_head(
        folder / "model.pt", "onnx-int8", folder / "onnx", calib=folder / "calib.npy", activation="gelu"
    )
    return folder


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    return write_labelled(tmp_path_factory.mktemp("labelled"))


@pytest.fixture(scope="module")
def c_compiler(tmp_path_factory):
    """With an empty cache of builds."""
    need("cc")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def photographed(tmp_path, monkeypatch):
    """Works in a folder with images in `calib` and `val`, and a box32 `model.pt`."""
    monkeypatch.chdir(tmp_path)
    write_sets(tmp_path, backbone_cases.SIZE)
    torch.save(make_state("box32"), "model.pt")
