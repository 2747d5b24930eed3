"""Checkpoints as editors save them, and commands as people mistype them."""

import json
import shutil
import sys

import pytest
from oracles import HY3, edit_config
from test_model_generation import TEMPLATE, add_tokenizer

import hycore
from hycore import cli

JSON_FILES = "config.json", "generation_config.json", "model.safetensors.index.json"
FORMS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "Windows line ends": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "floats": lambda text: json.dumps(json.loads(text, parse_int=float)).encode(),
    "nulls": lambda text: extended(text, dict.fromkeys(["rope_scaling", "qk_norm", "top_k", "use_bias"])),
    "Chinese": lambda text: extended(text, {"备注": "混元"}),
}


def extended(text, more):
    return json.dumps(more | json.loads(text), ensure_ascii=False).encode()


@pytest.fixture(scope="module")
def clean(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    saved(HY3)[0].save_pretrained(folder, max_shard_size="1MB")
    edit_config(folder, "generation_config.json", do_sample=True, top_k=40, eos_token_id=[7])
    add_tokenizer(folder, f"{TEMPLATE}\n答")
    return folder


@pytest.fixture
def folder(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / "我的 model [v2]")


def answers(source):
    prompts = ["混元", [{"role": "user", "content": "Hi"}]]
    return hycore.generate(hycore.load(source, "cpu"), prompts, 3, temperature=None, seed=0)


@pytest.mark.parametrize(
    ("names", "form"),
    [(JSON_FILES, form) for form in FORMS]
    + [(["chat_template.jinja"], "byte-order mark")]
    + [(["chat_template.jinja", "tokenizer.json", "tokenizer_config.json"], "Windows line ends")],
)
def test_another_form_gives_the_same_answers(clean, folder, names, form):
    for name in names:
        (folder / name).write_bytes(FORMS[form]((folder / name).read_text("utf-8")))
    assert answers(folder) == answers(clean)


@pytest.mark.parametrize("limit", [1, 1e30, "4096", None])
def test_the_length_limit_of_the_tokenizer_plays_no_part(clean, folder, limit):
    edit_config(folder, "tokenizer_config.json", model_max_length=limit)
    assert answers(folder) == answers(clean)


def test_a_path_may_start_at_home(clean, folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert answers(f"~/{folder.name}") == answers(clean)


@pytest.mark.parametrize("name", JSON_FILES)
@pytest.mark.parametrize("content", [b"", b'{"a": 1,}', b"null", '{"混元": 1}'.encode("gbk")])
def test_a_broken_file_is_named(folder, name, content):
    (folder / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name} (is not valid JSON|must hold a JSON object)"):
        hycore.load(folder, "cpu")


@pytest.mark.parametrize(("form", "cause"), [("byte-order mark", "BOM"), ("floats", "line 1")])
def test_a_tokenizer_that_transformers_refuses_is_left_out_with_the_cause(folder, form, cause):
    path = folder / "tokenizer.json"
    path.write_bytes(FORMS[form](path.read_text("utf-8")))
    with pytest.warns(UserWarning, match=f"tokenizer .* did not load.*{cause}"):
        assert hycore.load(folder, "cpu").tokenizer is None


@pytest.mark.parametrize("template", ["{% for m in messages %}", "{{ raise_exception('No system role') }}"])
def test_a_failing_chat_template_is_named(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(ValueError, match=r"the chat template failed on prompts\[1\]"):
        answers(folder)


def run_command(line, folder, monkeypatch):
    """The exit status. Any other exception than SystemExit would print a traceback."""
    words = [word.format(folder) for word in line.split(" ")]
    monkeypatch.setattr(sys, "argv", ["hycore", *words])
    with pytest.raises(SystemExit) as ended:
        cli.main()
    return ended.value.code


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate {}/absent Hi", "is not a folder"),
        ("generate {}/config.json Hi", "is not a folder"),
        ("generate {}/.. Hi", "config.json"),
        ("generate {} caf\udce9", "not valid Unicode"),
        ("generate {}  --raw", "is empty"),
        (f"generate {{}} {'a' * 600}", "context is 512"),
        ("generate {} Hi --dtype bf16", "dtype must be one of"),
        ("generate {} Hi --device gpu", "device must be like"),
        ("generate {} Hi --temperature nan", "temperature"),
        ("generate {} Hi --stop-token-id 320", "stop_token_ids"),
        ("generate {} Hi --draft-tokens 1", "no tensors of MTP layer 0"),
        ("generate {} Hi --mtp-variant tencent", "is not one of"),
        ("generate {0} Hi --adapter {0}", "adapter_config.json"),
        ("generate {} Hi --tp 2", "torchrun"),
        ("generate {} Hi --timeout 1e18", "timeout"),
        ("plan {}/tokenizer.json", "no model_type"),
        ("plan {}/model-typo.json", "model-typo.json"),
        ("plan {} --pp 4", "3 layers"),
        ("plan {} --tp 1000000000", "at most 1,024"),
    ],
    ids=lambda text: ascii(text[:36]),
)
def test_a_mistake_gets_a_message(clean, line, message, monkeypatch, capsys):
    assert run_command(line, clean, monkeypatch) == 2
    assert message in capsys.readouterr().err


def test_ctrl_c_ends_the_command_quietly(clean, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(hycore.reference, "swiglu", interrupted)  # inside an operator
    assert run_command("generate {} Hi --device cpu", clean, monkeypatch) == 130
