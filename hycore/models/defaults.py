"""How a checkpoint's authors would have it generate."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hycore.models.settings import Settings

# The keys that change transformers' output and that `generate` lacks, each with a value that changes nothing.
# Nor does a null or an empty list.
UNSUPPORTED = {
    "bad_words_ids": None, "begin_suppress_tokens": None, "constraints": None, "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None, "force_words_ids": None, "forced_bos_token_id": None,
    "forced_eos_token_id": None, "guidance_scale": 1, "max_time": None, "min_length": 0, "min_new_tokens": 0,
    "no_repeat_ngram_size": 0, "num_beams": 1, "num_return_sequences": 1, "penalty_alpha": 0,
    "sequence_bias": None, "stop_strings": None, "suppress_tokens": None, "token_healing": False,
    "watermarking_config": None,
}  # fmt: skip
UNSUPPORTED_IN_SAMPLING = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "typical_p": 1}


@dataclass(frozen=True)
class GenerationDefaults:
    stop_token_ids: frozenset[int] = frozenset()
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    unsupported: Mapping[str, Any] = field(default_factory=dict)
    """What else the authors set, and `generate` cannot follow."""

    def check_supported(self, greedy: bool) -> None:
        keys = [key for key in self.unsupported if not (greedy and key in UNSUPPORTED_IN_SAMPLING)]
        if keys:
            listed = ", ".join(f"{key} = {self.unsupported[key]!r}" for key in keys)
            raise ValueError(
                f"the generation config sets {listed}, which hycore does not support. To go on without, "
                "pass ignore_unsupported=True, or --ignore-unsupported to the command"
            )


def parse_defaults(
    config: Mapping[str, Any], generation_config: Mapping[str, Any] | None
) -> GenerationDefaults:
    """Where there is no generation config its keys are looked for in the config, as in transformers."""
    values = config if generation_config is None else generation_config
    settings = Settings(values, "the config" if generation_config is None else "the generation config")
    samples = settings.flag("do_sample", False)

    def signed(key: str) -> float:
        return settings.read(key, 0.0, "a number", lambda x: type(x) in (int, float))

    return GenerationDefaults(
        stop_token_ids=settings.token_ids("eos_token_id") or Settings(config).token_ids("eos_token_id"),
        temperature=settings.number("temperature", 1.0, or_zero=True) if samples else 0.0,
        top_k=max(0, settings.integer("top_k", 0, least=-1)),
        top_p=settings.number("top_p", 1.0, or_zero=True),
        min_p=settings.number("min_p", 0.0, or_zero=True),
        repetition_penalty=settings.number("repetition_penalty", 1.0),
        frequency_penalty=signed("frequency_penalty"),
        presence_penalty=signed("presence_penalty"),
        unsupported={
            key: values[key]
            for key, idle in (UNSUPPORTED | UNSUPPORTED_IN_SAMPLING).items()
            if values.get(key) not in (None, [], idle)
        },
    )
