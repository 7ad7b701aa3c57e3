"""Features from a backbone that is compiled to C."""

from pathlib import Path

import numpy as np
import pytest
from backbone_cases import GRID, HEAD, SIZE, cached, small_cnn
from detectors import write_labels
from reference import CLASSES

import hcompile
from hcompile import InputError
from hcompile.compiler.frontend.head import read_head

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("c_compiler", "photographed")]


def test_the_cache_says_that_it_was_compiled_and_is_not_mixed_with_floats(monkeypatch):
    backbone = small_cnn()
    (exact, plain), (found, record) = cached(backbone, "floats"), cached(backbone, compiled=True)
    assert 0 < np.sqrt(np.mean((found - exact) ** 2)) < 0.03 * exact.std()
    assert record.compiled and not plain.compiled and record.matches(plain) and "compiled to C" in str(record)
    with pytest.raises(InputError, match="made without --compiled"):
        cached(backbone, "floats", compiled=True)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert cached(backbone)[1].compiled  # a finished cache compiles nothing
    with pytest.raises(InputError, match="needs a C compiler"):
        cached(backbone, "new", compiled=True)


def test_a_head_trained_on_them_verifies_and_compiles():
    backbone = small_cnn()
    hcompile.compile_head("model.pt", "onnx-int8", "teacher", backbone=backbone, calib="calib", **HEAD)
    write_labels(Path("calib.json"), hcompile.run_head("teacher", images="calib", backbone=backbone), SIZE, CLASSES)
    data = {"annotations": "calib.json", "images": "calib", "backbone": backbone, "grid": GRID}
    hcompile.train_head(output="new.pt", **data, compiled=True, steps=10, views=2)
    assert read_head("new.pt", {}).provenance.backbone.compiled
    for whole in (False, True):
        hcompile.compile_head("new.pt", "onnx-int8", "out", with_backbone=whole, backbone=backbone, calib="calib")
        assert not hcompile.verify_head("out", images="val", backbone=backbone).problems()
    with pytest.raises(InputError, match="trained or tuned on"):
        hcompile.verify_head("out", images="calib", backbone=backbone)
