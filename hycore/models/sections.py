"""The parts of a config that every family spells alike: RoPE and quantisation."""

import math

from hycore.layers import Fp8Format, Rope, Yarn
from hycore.layers.fp8 import Scaling
from hycore.models.settings import MAX_SIZE, Settings
from hycore.reference.numerics import FP8_BLOCK

STRATEGIES: dict[str, Scaling] = {"tensor": "tensor", "channel": "row", "block": "block"}


def parse_rope(settings: Settings, theta: float, interleaved: bool) -> tuple[Rope, int]:
    """The RoPE, whose base is `theta` by default, and the context: scaling may stretch the config's."""
    kind, scaling = "default", settings
    settings.supported("partial_rotary_factor", 1)
    theta = settings.number("rope_theta", theta)
    for key in "rope_parameters", "rope_scaling":
        section = settings.section(key)
        section.supported("partial_rotary_factor", 1)
        theta = section.number("rope_theta", theta)
        named = section.supported(section.spelling("rope_type", "type"), "default", "linear", "yarn")
        if named != "default":
            kind, scaling = named, section
    if theta <= 1:
        raise ValueError(f"rope_theta must be above 1, got {theta}")
    context = settings.integer("max_position_embeddings", 131_072)
    if kind == "default":
        return Rope(theta, interleaved), context

    key = "original_max_position_embeddings"
    trained = scaling.integer(key, settings.integer(key, context))
    factor = scaling.number("factor", context / trained if key in scaling else None)
    if trained * factor > MAX_SIZE:
        raise ValueError(f"the RoPE factor {factor:g} stretches the context past {MAX_SIZE:,} tokens")
    yarn = _yarn(scaling, factor, trained) if kind == "yarn" else None
    return Rope(theta, interleaved, factor, yarn), max(context, int(trained * factor))


def _yarn(settings: Settings, factor: float, trained: int) -> Yarn:
    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    above, below = (settings.number(key, 0, or_zero=True) for key in ("mscale", "mscale_all_dim"))
    return Yarn(
        trained_positions=trained,
        fast_turns=settings.number("beta_fast", 32),
        slow_turns=settings.number("beta_slow", 1),
        whole_pairs=settings.flag("truncate", True),
        magnitude=settings.number(
            "attention_factor", growth(above) / growth(below) if above and below else growth(1)
        ),
    )


def parse_quantization(settings: Settings) -> tuple[Fp8Format | None, bool]:
    """The format of the FP8 products, if there are any; and whether only the weights are in FP8."""
    if "quantization_config" not in settings:
        return None, False
    section = settings.section("quantization_config")
    if section.supported("quant_method", "fp8", "compressed-tensors") == "fp8":
        section.supported("fmt", "e4m3")
        section.supported("weight_block_size", [FP8_BLOCK, FP8_BLOCK])
        static = section.supported("activation_scheme", "dynamic", "static") == "static"
        return Fp8Format("block" if "weight_block_size" in section else "tensor", static), False

    if list(section.section("transform_config")):
        raise ValueError("transform_config in quantization_config is not supported")
    groups = section.section("config_groups")
    formats = [_compressed_group(groups.section(name)) for name in groups]
    weight_only = any("input_activations" not in groups.section(name) for name in groups)
    if weight_only or not formats:
        return None, weight_only
    return Fp8Format(formats[0].scaling, all(x.static for x in formats)), False


def _compressed_group(group: Settings) -> Fp8Format:
    weights, inputs = group.section("weights"), group.section("input_activations")
    for part in weights, inputs:
        part.supported("type", "float")
        part.supported("num_bits", 8)
        part.supported("symmetric", True)
    weights.supported("block_structure", [FP8_BLOCK, FP8_BLOCK])
    static = not inputs.flag("dynamic", False)
    return Fp8Format(STRATEGIES[weights.supported("strategy", *STRATEGIES)], static)
