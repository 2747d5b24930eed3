"""Pads a Hugging Face config, of any family, for a tensor-parallel size."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from hycore.parallel.padding import checked_size, pad_heads, pad_width, round_up

ConfigT = TypeVar("ConfigT")

HEADS, KV_HEADS = "num_attention_heads", "num_key_value_heads"
LINEAR_KEYS, LINEAR_VALUES = "linear_num_key_heads", "linear_num_value_heads"
WIDTHS = (
    "intermediate_size",
    "moe_intermediate_size",
    "expert_hidden_dim",
    "intermediate_size_mlp",
    "shared_expert_intermediate_size",
)
TEXT_SECTIONS = "text_config", "llm_config", "language_config", "thinker_config"
DEFAULT_HEAD_DIMS = {"hy_v3": 128, "ernie4_5": 128}  # elsewhere the heads divide the hidden size


def pad_config(config: ConfigT, tp_size: int, weight_block_size: Sequence[int] | None = None) -> ConfigT:
    """A copy of a dict or a transformers config, whose heads and widths `tp_size` ranks can share.

    The true sizes are recorded under `original_*`, and padding starts from them: a config that is padded
    again comes out as if it had been padded only once.

    Args:
        weight_block_size: the quantisation block, such as `[128, 128]`. By default the config's.
    """
    checked_size("tp_size", tp_size)
    if not isinstance(config, Mapping) and not hasattr(config, "to_dict"):
        raise ValueError(f"config must be a dict or a transformers config, got {type(config).__name__}")
    if not _describes_text(config):
        raise ValueError(f"the config has no {HEADS}, nor has a text config inside it")
    return _pad(config, tp_size, weight_block_size)


def _pad(config: Any, tp: int, block_size: Sequence[int] | None) -> Any:
    if block_size is None:
        block_size = _announced_block(_get(config, "quantization_config"))
    block = _block_side(block_size)
    changes = _heads(config, tp, block) | _linear_heads(config, tp) | _widths(config, tp, block)
    for key in TEXT_SECTIONS:
        if (section := _get(config, key)) is not None:
            changes[key] = _pad(section, tp, block_size)
    vision = _get(config, "vision_config")
    if _get(vision, "model_type") == "siglip_vision_model":
        changes["vision_config"] = _pad(vision, tp, block_size)
    return _with(config, changes)


def _heads(config: Any, tp: int, block: int | None) -> dict[str, Any]:
    if _get(config, HEADS) is None:
        return {}
    heads = _size(config, HEADS)
    grouped = _get(config, KV_HEADS) is not None
    kv_heads = _size(config, KV_HEADS) if grouped else heads
    head_key, head_dim = _head_size(config, heads)
    padded, padded_kv = pad_heads(heads, kv_heads, head_dim, tp, block)
    changes = {HEADS: padded, _record(HEADS): heads, _record(KV_HEADS): kv_heads}
    if grouped:
        changes[KV_HEADS] = padded_kv
    if _get(config, head_key) != head_dim:
        changes[head_key] = head_dim
    return changes


def _head_size(config: Any, heads: int) -> tuple[str, int]:
    """Its key and value. It has to be written down, since more heads would imply a smaller one."""
    if _get(config, "qk_nope_head_dim") is not None:
        return "qk_head_dim", _size(config, "qk_nope_head_dim", 0) + _size(config, "qk_rope_head_dim", 0)
    if _get(config, "head_dim") is not None:
        return "head_dim", _size(config, "head_dim")
    default = DEFAULT_HEAD_DIMS.get(_get(config, "model_type"))
    return "head_dim", default or checked_size("head_dim", _size(config, "hidden_size") // heads)


def _linear_heads(config: Any, tp: int) -> dict[str, Any]:
    if _get(config, LINEAR_KEYS) is None:
        return {}
    keys, values = _size(config, LINEAR_KEYS), _size(config, LINEAR_VALUES)
    if values % keys:
        raise ValueError(f"{LINEAR_VALUES} ({values}) must be a multiple of {LINEAR_KEYS} ({keys})")
    padded = round_up(keys, tp)
    originals = {_record(LINEAR_KEYS): keys, _record(LINEAR_VALUES): values}
    return originals | {LINEAR_KEYS: padded, LINEAR_VALUES: padded * (values // keys)}


def _widths(config: Any, tp: int, block: int | None) -> dict[str, Any]:
    def pad(key: str, width: Any) -> Any:
        if isinstance(width, list):  # one for each layer or modality
            return [pad(key, each) for each in width]
        return pad_width(checked_size(key, width, least=0), tp, block)

    changes: dict[str, Any] = {}
    for key in WIDTHS:
        if (width := _original(config, key)) is not None:
            changes |= {key: pad(key, width), _record(key): width}
    return changes


def _announced_block(quantization: Any) -> Sequence[int] | None:
    groups = (_get(quantization, "config_groups") or {}).values()
    for part in quantization, *(_get(group, "weights") for group in groups):
        if block_size := _get(part, "weight_block_size") or _get(part, "block_structure"):
            return block_size
        if (group_size := _get(part, "group_size")) not in (None, -1):
            return [group_size]
    return None


def _block_side(block_size: Sequence[int] | None) -> int | None:
    if block_size is None:
        return None
    if (
        not isinstance(block_size, list | tuple)
        or len(block_size) not in (1, 2)
        or block_size[0] != block_size[-1]
    ):
        raise ValueError(f"weight_block_size must be square, like [128, 128], got {block_size!r}")
    return checked_size("each side of weight_block_size", block_size[0])


def _describes_text(config: Any) -> bool:
    sections = (_get(config, key) for key in TEXT_SECTIONS)
    return _get(config, HEADS) is not None or any(_describes_text(x) for x in sections if x is not None)


def _record(key: str) -> str:
    """Where a key's true value is kept. The names are those that SGLang's models read."""
    return "original_total_num_kv_heads" if key == KV_HEADS else f"original_{key}"


def _original(config: Any, key: str) -> Any:
    return _get(config, _record(key)) or _get(config, key)


def _size(config: Any, key: str, least: int = 1) -> int:
    return checked_size(key, _original(config, key), least)


def _get(config: Any, key: str) -> Any:
    """None for a key that is null or absent, or whose whole section is."""
    return config.get(key) if isinstance(config, Mapping) else getattr(config, key, None)


def _with(config: Any, changes: dict[str, Any]) -> Any:
    if isinstance(config, Mapping):
        return copy.deepcopy({**config, **changes})
    changed = copy.deepcopy(config)
    for key, value in copy.deepcopy(changes).items():
        setattr(changed, key, value)
    return changed
