"""`features` and `verify` under torchrun, on the loopback interface."""

import os
import socket
import subprocess
import sys

import pytest
import torch
from faults import contents
from parity_cases import edited_copy, flags, write_set
from reference import CHANNELS
from scenery import write_images

import hcompile


def torchrun(*arguments):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, "-m", "hcompile"]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "HF_HUB_OFFLINE": "1"}
    return subprocess.run([*launcher, *map(str, arguments)], env=variables, capture_output=True, text=True, timeout=400)


@pytest.mark.slow
def test_the_merged_report_equals_one_process_s(command, tiny, tmp_path):
    data, head = write_set(tiny, tmp_path, 50), edited_copy(tiny / "onnx", tmp_path / "head")
    assert command("verify", head, *flags(data), "-o", "alone")[0] == 1
    result = torchrun("verify", head, *flags(data), "-o", "shared")
    assert result.returncode == 1 and result.stdout.count("verdict: fail") == 1, result.stderr
    assert contents(tmp_path / "shared") == contents(tmp_path / "alone")
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
def test_the_merged_cache_equals_one_process_s(command, tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.Dinov2Config(hidden_size=CHANNELS, num_hidden_layers=1, num_attention_heads=2, image_size=56)
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "backbone")
    write_images(tmp_path / "images", [f"{k}.png" for k in range(5)])
    options = ["features", "--images", "images", "--backbone", tmp_path / "backbone", "--grid", "4"]
    status, printed, _ = command(*options, "-o", "alone")
    result = torchrun(*options, "-o", "shared")
    assert (status, result.returncode) == (0, 0), result.stderr
    assert result.stdout == printed.replace("alone", "shared")
    assert contents(tmp_path / "shared") == contents(tmp_path / "alone")


@pytest.mark.slow
def test_no_thread_of_the_group_outlives_it():
    script = """
from pathlib import Path
from hcompile.runtime.shards import sharing
count = lambda: sum("gloo" in each.read_text() for each in Path("/proc/self/task").glob("*/comm"))
with sharing():
    import torch.distributed.nn  # as a backbone's library does
    print(count() > 0)
print(count())
"""
    variables = {"TORCHELASTIC_RUN_ID": "a", "RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    variables |= {"MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    printed = subprocess.check_output([sys.executable, "-I", "-c", script], env=os.environ | variables, text=True)
    assert printed.split()[-2:] == ["True", "0"]


def test_one_rank_of_a_training_job_can_verify_alone(tiny, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "training", "RANK": "0", "WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    assert hcompile.verify_head(tiny / "onnx", features=tiny / "features.npy").images == 20
