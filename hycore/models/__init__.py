"""One decoder stack, and the config that tells it which family it is."""

from hycore.models.config import Config, MoEConfig
from hycore.models.decoder import Model
from hycore.models.families import parse_config

__all__ = ["Config", "MoEConfig", "Model", "parse_config"]
