"""The arithmetic of spreading a model over ranks. Nothing here touches a device."""

from hycore.parallel.configs import pad_config
from hycore.parallel.sharding import ModelSizes, Parallel, Shard, Slice

__all__ = ["ModelSizes", "Parallel", "Shard", "Slice", "pad_config"]
