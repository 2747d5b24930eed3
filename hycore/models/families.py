"""Turns each family's Hugging Face config into a `Config`, and refuses what the decoder would get wrong."""

from collections.abc import Mapping
from typing import Any

from hycore.models.config import DTYPES, Config, MoEConfig
from hycore.models.settings import Settings


def parse_config(values: Mapping[str, Any]) -> Config:
    settings = Settings(values)
    if "model_type" not in settings:
        raise ValueError("the config has no model_type")
    parse = FAMILIES[settings.supported("model_type", *FAMILIES)]
    if "quantization_config" in settings:
        raise ValueError("quantization_config is not supported: use a checkpoint that is not quantised")
    settings.supported("hidden_act", "silu")
    config = parse(settings)
    if config.heads % config.kv_heads:
        raise ValueError(
            f"num_attention_heads ({config.heads}) must be a multiple of "
            f"num_key_value_heads ({config.kv_heads})"
        )
    if config.head_dim % 2:
        raise ValueError(f"head_dim must be even for RoPE, got {config.head_dim}")
    return config


def _hy3(settings: Settings) -> Config:
    settings.supported("attention_bias", False)
    settings.supported("mlp_bias", False)
    layers = settings.integer("num_hidden_layers")
    return Config(
        model_type="hy_v3",
        vocab_size=settings.integer("vocab_size"),
        hidden_size=settings.integer("hidden_size"),
        layers=layers,
        mtp_layers=settings.integer("num_nextn_predict_layers", 0, least=0),
        heads=settings.integer("num_attention_heads"),
        kv_heads=settings.integer("num_key_value_heads"),
        head_dim=settings.integer("head_dim", 128),
        qk_norm=settings.flag(settings.spelling("qk_norm", "use_qk_norm"), True),
        norm_eps=settings.number("rms_norm_eps", 1e-5),
        rope_theta=_rope_theta(settings, 11_158_840),
        max_positions=settings.integer("max_position_embeddings", 131_072),
        dense_width=settings.integer("intermediate_size"),
        moe=_hy3_moe(settings, layers),
        tied_head=settings.flag("tie_word_embeddings", False),
        eos_token_ids=settings.token_ids("eos_token_id"),
        dtype=DTYPES[settings.supported(settings.spelling("dtype", "torch_dtype"), *DTYPES)],
    )


def _hy3_moe(settings: Settings, layers: int) -> MoEConfig | None:
    sparse = _hy3_sparse_layers(settings, layers)
    if not sparse:
        return None
    settings.supported("moe_router_use_sigmoid", True)
    settings.supported("moe_router_enable_expert_bias", True)
    experts = settings.integer(settings.spelling("num_experts", "num_local_experts"))
    top_k = settings.integer("num_experts_per_tok")
    if top_k > experts:
        raise ValueError(f"num_experts_per_tok ({top_k}) is more than num_experts ({experts})")
    return MoEConfig(
        layers=sparse,
        experts=experts,
        top_k=top_k,
        # Hy-Memory gives different values for these two, and its tensors follow the first.
        width=settings.integer(settings.spelling("expert_hidden_dim", "moe_intermediate_size")),
        shared_experts=settings.integer("num_shared_experts", 1, least=0),
        renormalize=settings.flag("route_norm", True),
        scale=settings.number("router_scaling_factor", 2.826),
    )


def _hy3_sparse_layers(settings: Settings, layers: int) -> frozenset[int]:
    dense = settings.integer("first_k_dense_replace", 1, least=0)
    counted = ["dense" if i < dense else "sparse" for i in range(layers)]
    kinds = settings.read(
        "mlp_layer_types",
        counted,
        f"'dense' or 'sparse' for each of {layers} layers",
        lambda x: isinstance(x, list) and len(x) == layers and all(kind in ("dense", "sparse") for kind in x),
    )
    if "first_k_dense_replace" in settings and kinds != counted:
        raise ValueError(f"first_k_dense_replace ({dense}) contradicts mlp_layer_types ({kinds})")
    return frozenset(i for i, kind in enumerate(kinds) if kind == "sparse")


def _rope_theta(settings: Settings, default: float) -> float:
    theta = settings.number("rope_theta", default)
    settings.supported("partial_rotary_factor", 1)
    for key in "rope_scaling", "rope_parameters":
        rope = settings.section(key)
        kind = rope.spelling("rope_type", "type")
        rope.read(kind, "default", f"'default' (scaling in {key} is not supported)", lambda x: x == "default")
        rope.supported("partial_rotary_factor", 1)
        theta = rope.number("rope_theta", theta)
    return theta


FAMILIES = {"hy_v3": _hy3}
