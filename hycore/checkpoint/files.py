"""The files of a checkpoint in Hugging Face's layout."""

import json
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub
from safetensors import SafetensorError, safe_open

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json"


def locate(source: str | Path, config_only: bool = False) -> Path:
    """The folder of a checkpoint. A string that names no folder is a hub id, and is downloaded."""
    if (path := Path(os.path.expanduser(source))).is_dir():
        return path
    if not isinstance(source, str) or path.exists() or source.startswith(("/", ".", "~")):
        raise FileNotFoundError(f"{source} is not a folder")
    patterns = [CONFIG] if config_only else ["*.json", "*.safetensors", "*.jinja", "*.model", "merges.txt"]
    try:
        return Path(huggingface_hub.snapshot_download(source, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{source} is not a folder, and the hub did not supply it: {error}"
        ) from error


def find_config(source: str | Path) -> dict[str, Any]:
    """The config in a JSON file, or in a checkpoint's folder or on the hub."""
    path = Path(os.path.expanduser(source))
    return read_object(path) if path.suffix == ".json" or path.is_file() else read_config(source)


def read_config(source: str | Path) -> dict[str, Any]:
    return read_object(locate(source, config_only=True) / CONFIG)


def read_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return value


def read_generation_config(folder: Path) -> dict[str, Any] | None:
    return read_object(folder / GENERATION_CONFIG) if (folder / GENERATION_CONFIG).is_file() else None


def list_shards(folder: Path) -> list[Path]:
    names = sorted(set(_weight_map(folder).values())) or [WEIGHTS]
    for name in names:
        if Path(name).name != name:
            raise ValueError(f"{folder / INDEX} may only list files of its own folder, got {name}")
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder} lacks {name}, which {INDEX} lists")
    return [folder / name for name in names]


def expected_file(folder: Path, tensor: str) -> Path:
    """The file that should hold a tensor, or that should say where it is."""
    weight_map = _weight_map(folder)
    return folder / (weight_map.get(tensor, INDEX) if weight_map else WEIGHTS)


def _weight_map(folder: Path) -> dict[str, str]:
    """Each tensor's file, or nothing if the checkpoint is one file."""
    index, single = folder / INDEX, (folder / WEIGHTS).is_file()
    if not index.is_file():
        if not single:
            raise FileNotFoundError(f"{folder} has neither {WEIGHTS} nor {INDEX}: only safetensors are read")
        return {}
    weight_map = read_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} has no weight_map")
    if single and WEIGHTS not in weight_map.values():  # saving one file over shards leaves their index behind
        return {}
    return {tensor: str(name) for tensor, name in weight_map.items()}


@contextmanager
def open_shard(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as shard:
            yield shard
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from None


def read_tokenizer(folder: Path, config: Mapping[str, Any]) -> "PreTrainedTokenizerBase | None":
    if not any((folder / name).is_file() for name in TOKENIZER_FILES):
        return None
    # This takes seconds, which users of the operators should not pay.
    from transformers import AutoConfig, AutoTokenizer

    # Otherwise transformers would read the config again, by stricter rules.
    family = AutoConfig.for_model(config["model_type"], tokenizer_class=config.get("tokenizer_class"))
    try:
        # The model's context is what limits a prompt.
        tokenizer = AutoTokenizer.from_pretrained(
            folder, config=family, trust_remote_code=False, model_max_length=None
        )
    except Exception as error:  # tokenizers raises nothing narrower
        warnings.warn(
            f"the tokenizer in {folder} did not load, so prompts must be ids: {error}", stacklevel=3
        )
        return None
    if isinstance(tokenizer.chat_template, str):  # a byte-order mark would begin every chat
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\ufeff")
    return tokenizer
