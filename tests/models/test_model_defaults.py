"""What `generate` takes from a checkpoint's generation config, and what it refuses."""

import pytest
from oracles import edit_config, greedy
from test_model_generation import add_tokenizer
from transformers import AutoModelForCausalLM, GenerationConfig
from typer.testing import CliRunner

import hycore
from hycore.cli import app
from hycore.models.defaults import UNSUPPORTED, UNSUPPORTED_IN_SAMPLING, parse_defaults

SETTINGS = {
    "temperature": 0.7,
    "top_k": 9,
    "top_p": 0.8,
    "min_p": 0.6,
    "repetition_penalty": 0.8,
    "frequency_penalty": 0.5,
    "presence_penalty": -0.5,
}
IDLE = dict(zip(SETTINGS, (1, 0, 1, 0, 1, 0, 0), strict=True))


def test_the_generation_config_supplies_what_is_not_given(editable):
    edit_config(editable, eos_token_id=1)
    edit_config(editable, "generation_config.json", do_sample=True, eos_token_id=[2, 3], **SETTINGS)
    model = hycore.load(editable, "cpu")

    def run(**options):
        return hycore.generate(model, [[1, 2]] * 8, 12, seed=0, **options)

    assert model.defaults.stop_token_ids == {2, 3}
    assert (followed := run(temperature=None)) == run(**SETTINGS)
    for key, value in IDLE.items():
        assert run(**{"temperature": None, key: value}) != followed, key
    assert run() == run(temperature=1, top_k=1) == run(temperature=1e-30) != followed


def test_the_command_takes_each_setting(editable):
    add_tokenizer(editable)
    edit_config(editable, "generation_config.json", num_beams=2)
    options = [f"--{key.replace('_', '-')}={value}" for key, value in SETTINGS.items()]
    line = ["generate", str(editable), "Hi", "--device=cpu", "--max-new-tokens=40", "--seed=0", *options]
    assert "--ignore-unsupported" in str(CliRunner().invoke(app, line).exception)
    model = hycore.load(editable, "cpu")
    (output,) = hycore.generate(model, ["Hi"], 40, seed=0, ignore_unsupported=True, **SETTINGS)
    assert (
        CliRunner().invoke(app, [*line, "--ignore-unsupported"]).stdout_bytes.decode() == f"{output.text}\n"
    )


@pytest.mark.parametrize("has_own_file", [False, True])
def test_the_config_stands_in_for_a_missing_generation_config(editable, has_own_file):
    edit_config(editable, repetition_penalty=0.5)
    if not has_own_file:
        (editable / "generation_config.json").unlink()
    model, theirs = hycore.load(editable, "cpu"), AutoModelForCausalLM.from_pretrained(editable)
    assert model.defaults.repetition_penalty == (1 if has_own_file else 0.5)
    assert hycore.generate(model, [[1, 2]], 12)[0].token_ids == greedy(theirs, [1, 2], 12)


@pytest.mark.parametrize(
    ("key", "value"),
    [("num_beams", 4), ("suppress_tokens", [5]), ("forced_bos_token_id", 0), ("typical_p", 0.5)],
)
def test_a_key_that_cannot_be_followed_is_named(checkpoint, editable, key, value):
    edit_config(editable, "generation_config.json", **{key: value})
    model, plain = hycore.load(editable, "cpu"), hycore.load(checkpoint, "cpu")
    with pytest.raises(ValueError, match=f"sets {key} = .* ignore_unsupported=True"):
        hycore.generate(model, [[1]], 4, 1.0)
    assert hycore.generate(model, [[1]], 4, ignore_unsupported=key != "typical_p") == hycore.generate(
        plain, [[1]], 4
    )


def test_the_defaults_of_transformers_may_be_written_out():
    values = GenerationConfig().to_dict() | GenerationConfig._get_default_generation_params()
    assert not parse_defaults({}, values | {"suppress_tokens": [], "num_beams": 1.0}).unsupported


def test_every_key_of_transformers_is_followed_or_refused_or_changes_no_token():
    followed = {*SETTINGS, "do_sample", "eos_token_id"}
    given_by_the_caller = {"max_length", "max_new_tokens"}
    need_beams = {"early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups", "low_memory"}
    change_no_token = (
        "assistant", "cache", "compile", "output_", "lookbehind", "_from_model_config", "_commit_hash",
        "bos_token_id", "continuous_batching_config", "decoder_start_token_id", "max_matching_ngram_size",
        "pad_token_id", "prefill_chunk_size", "prompt_lookup_num_tokens", "remove_invalid_values", "use_mtp",
        "renormalize_logits", "return_dict_in_generate", "speculation_type", "transformers_version",
    )  # fmt: skip
    known = {*UNSUPPORTED, *UNSUPPORTED_IN_SAMPLING, *followed, *given_by_the_caller, *need_beams}
    others = vars(GenerationConfig()).keys() - known
    assert not [key for key in others if not any(part in key for part in change_no_token)]
