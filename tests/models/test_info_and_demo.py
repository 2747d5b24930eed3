import subprocess
import sys

import torch
from typer.testing import CliRunner

import hycore
from hycore.cli import app
from hycore.layers import attention
from hycore.ops.library import native


def invoke(*arguments):
    return CliRunner().invoke(app, arguments, env={"COLUMNS": "200"}, catch_exceptions=False)


def path_of(device):
    return "CUDA kernels" if device.type == "cuda" else "PyTorch reference"


def test_info_gives_the_build_the_machine_and_the_path(device):
    result = invoke("info")
    assert result.exit_code == 0
    for fact in *native.build_info().values(), torch.__version__, path_of(device):
        assert fact in result.output


def test_demo_agrees_with_the_reference(device):
    result = invoke("demo", "--device", device.type)
    assert result.exit_code == 0, result.output
    for fact in path_of(device), "tokens/s", "agrees with the reference":
        assert fact in result.output


def test_demo_fails_when_an_operator_is_wrong(monkeypatch):
    def wrong_in_bf16(qkv, *args, **options):
        return hycore.rope_norm_store(qkv, *args, norm_first=qkv.dtype != torch.bfloat16, **options)

    monkeypatch.setattr(attention, "rope_norm_store", wrong_in_bf16)
    result = invoke("demo", "--device", "cpu")
    assert result.exit_code == 1
    assert "DISAGREES" in result.output


def test_a_mistake_gets_one_line_and_no_traceback():
    command = [sys.executable, "-m", "hycore", "demo", "--device", "cuda:99"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "error: device cuda:99 does not exist" in result.stderr
    assert "Traceback" not in result.stderr
