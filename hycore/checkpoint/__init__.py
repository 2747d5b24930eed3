"""The only code that knows a checkpoint's files and the names of its tensors."""

from hycore.checkpoint.loading import from_config, load, load_draft, reload

__all__ = ["from_config", "load", "load_draft", "reload"]
