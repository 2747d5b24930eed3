import shutil

import pytest
import smollm
import torch
from oracles import assert_greedy, greedy
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import hycore
from hycore.cli import app

QUESTIONS = (
    "What is the capital of France?",
    "Write one short sentence about the sea, and why people like it.",
)


@pytest.fixture(scope="module")
def original():
    try:
        return smollm.download()
    except Exception as error:  # each HTTP client has errors of its own
        pytest.skip(f"{smollm.NAME} is neither cached nor within reach: {error!r}")


@pytest.fixture(scope="module")
def as_hy3(original, tmp_path_factory):
    folder = smollm.write_as_hy3(original, tmp_path_factory.mktemp("smollm"))
    yield folder
    shutil.rmtree(folder)


def test_chats_get_the_same_greedy_text_as_from_transformers(original, as_hy3, device):
    oracle = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(original)
    model = hycore.load(as_hy3, device, torch.float32 if device.type == "cpu" else None)
    chats, streamed = [[{"role": "user", "content": question}] for question in QUESTIONS], [[], []]
    outputs = hycore.generate(model, chats, 24, prefill_chunk=50, on_text=lambda i, x: streamed[i].append(x))

    prompts = [tokenizer.apply_chat_template(x, add_generation_prompt=True, return_dict=False) for x in chats]
    if model.dtype == torch.float32:
        expected = [tokenizer.decode(greedy(oracle, x, 24), skip_special_tokens=True) for x in prompts]
        assert [output.text for output in outputs] == expected
    else:
        assert_greedy(model, oracle, prompts, outputs)
    assert ["".join(pieces) for pieces in streamed] == [output.text for output in outputs]
    assert "Paris" in outputs[0].text
    assert outputs[0].finish_reason == "stop"


def test_the_command_answers_through_the_chat_template(as_hy3, device):
    arguments = ["generate", str(as_hy3), QUESTIONS[0], "--device", device.type, "--max-new-tokens", "7"]
    result = CliRunner().invoke(app, arguments + ["--dtype", "float32"] * (device.type == "cpu"))
    assert result.stdout == "The capital of France is Paris.\n"
