"""Turns each family's Hugging Face config into a `Config`, and refuses what the decoder would get wrong."""

from collections.abc import Mapping
from typing import Any

from hycore.models.config import DTYPES, Config, MoEConfig
from hycore.models.sections import parse_quantization, parse_rope
from hycore.models.settings import Settings
from hycore.parallel.configs import DEFAULT_HEAD_DIMS

MODEL_TYPES = "hy_v3", "ernie4_5", "ernie4_5_moe"
MAX_EXPERTS, MAX_PICKS = 1024, 32  # the operators' limits
MAX_LAYERS = MAX_HEADS = MAX_HEAD_SIZE = 1024


def parse_config(values: Mapping[str, Any]) -> Config:
    settings = Settings(values)
    if "model_type" not in settings:
        raise ValueError("the config has no model_type")
    model_type = settings.supported("model_type", *MODEL_TYPES)
    hy3 = model_type == "hy_v3"
    settings.supported("hidden_act", "silu")
    for key in "attention_bias", "mlp_bias", "use_bias":
        settings.supported(key, False)

    layers, hidden_size = (
        settings.integer("num_hidden_layers", most=MAX_LAYERS),
        settings.integer("hidden_size"),
    )
    heads, kv_heads = (settings.integer(f"num_{x}_heads", most=MAX_HEADS) for x in ("attention", "key_value"))
    if heads % kv_heads:
        raise ValueError(
            f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})"
        )
    implied = DEFAULT_HEAD_DIMS.get(model_type, hidden_size // heads)
    head_dim = settings.integer("head_dim", implied, most=MAX_HEAD_SIZE)
    if head_dim % 2:
        raise ValueError(f"head_dim must be even for RoPE, got {head_dim}")
    rope, max_positions = parse_rope(settings, theta=11_158_840 if hy3 else 500_000, interleaved=not hy3)
    parse_moe = {"hy_v3": _hy3_moe, "ernie4_5_moe": _ernie_moe}.get(model_type)
    fp8, weight_only_fp8 = parse_quantization(settings)
    return Config(
        model_type=model_type,
        vocab_size=settings.integer("vocab_size"),
        hidden_size=hidden_size,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        qk_norm=hy3 and settings.flag(settings.spelling("qk_norm", "use_qk_norm"), True),
        norm_eps=settings.number("rms_norm_eps", 1e-5),
        rope=rope,
        max_positions=max_positions,
        dense_width=settings.integer("intermediate_size"),
        moe=parse_moe(settings, layers) if parse_moe else None,
        tied_head=settings.flag("tie_word_embeddings", not hy3),
        mtp_layers=settings.integer("num_nextn_predict_layers", 0, least=0),
        dtype=DTYPES[settings.supported(settings.spelling("dtype", "torch_dtype"), *DTYPES)],
        fp8=fp8,
        weight_only_fp8=weight_only_fp8,
    )


def _hy3_moe(settings: Settings, layers: int) -> MoEConfig | None:
    sparse = _hy3_sparse_layers(settings, layers)
    if not sparse:
        return None
    settings.supported("moe_router_use_sigmoid", True)
    settings.supported("moe_router_enable_expert_bias", True)
    experts, top_k = _counts(
        settings, settings.spelling("num_experts", "num_local_experts"), "num_experts_per_tok"
    )
    return MoEConfig(
        layers=sparse,
        experts=experts,
        top_k=top_k,
        # Hy-Memory gives different values for these two, and its tensors follow the first.
        width=settings.integer(settings.spelling("expert_hidden_dim", "moe_intermediate_size")),
        shared_experts=settings.integer("num_shared_experts", 1, least=0, most=MAX_PICKS),
        scoring="sigmoid",
        renormalize=settings.flag("route_norm", True),
        scale=settings.number("router_scaling_factor", 2.826),
        fp32_router=False,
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


def _ernie_moe(settings: Settings, layers: int) -> MoEConfig | None:
    for key in "moe_num_experts", "moe_intermediate_size", "moe_layer_start_index", "moe_layer_end_index":
        expected = "one number (the vision-language model, which has lists, is not supported)"
        settings.read(key, 0, expected, lambda x: not isinstance(x, list))
    settings.supported("moe_norm_min", 1e-12)
    first = settings.integer("moe_layer_start_index", 1, least=0)
    last = settings.integer("moe_layer_end_index", -1, least=-1)
    interval = settings.integer("moe_layer_interval", 1)
    stop = layers if last == -1 else min(layers, last + 1)
    sparse = frozenset(i for i in range(first, stop) if (i + 1) % interval == 0)
    if not sparse:
        return None
    experts, top_k = _counts(
        settings,
        settings.spelling("moe_num_experts", "num_experts"),
        settings.spelling("moe_k", "num_experts_per_tok"),
    )
    return MoEConfig(
        layers=sparse,
        experts=experts,
        top_k=top_k,
        width=settings.integer("moe_intermediate_size"),
        shared_experts=settings.integer("moe_num_shared_experts", 2, least=0, most=MAX_PICKS),
        scoring="softmax",
        renormalize=True,
        scale=1.0,
        fp32_router=True,
    )


def _counts(settings: Settings, experts_key: str, top_k_key: str) -> tuple[int, int]:
    experts = settings.integer(experts_key, most=MAX_EXPERTS)
    top_k = settings.integer(top_k_key, most=MAX_PICKS)
    if top_k > experts:
        raise ValueError(f"{top_k_key} ({top_k}) is more than {experts_key} ({experts})")
    return experts, top_k
