"""Runs vLLM's ERNIE draft model on the CPU: `vllm_draft.py CHECKPOINT FILE`.

FILE holds the next tokens and the trunk's hidden states, and is overwritten with the logits. vLLM's CUDA
build has no CPU attention, so SDPA stands in for that module. It is a script as it sets process-wide state.
"""

import os
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file
from torch.nn.functional import scaled_dot_product_attention

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


class CausalAttention(torch.nn.Module):
    def __init__(self, heads, head_dim, scale, **options):
        super().__init__()
        self.head_dim, self.scale = head_dim, scale

    def forward(self, *qkv):
        heads = (x.unflatten(1, (-1, self.head_dim)).transpose(0, 1) for x in qkv)
        y = scaled_dot_product_attention(*heads, is_causal=True, scale=self.scale, enable_gqa=True)
        return y.transpose(0, 1).flatten(1)


def use_plain_cpu():
    from vllm import platforms

    class PlainCpu(platforms.Platform):
        _enum = platforms.PlatformEnum.OOT
        device_name = device_type = "cpu"
        dispatch_key, dist_backend, simple_compile_backend = "CPU", "gloo", "eager"

    platforms.current_platform = PlainCpu()


@torch.no_grad()
def main(folder, exchange):
    use_plain_cpu()
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.models import ernie45_moe, ernie_mtp

    arguments = EngineArgs(model=str(folder), skip_tokenizer_init=True, dtype="float32", enforce_eager=True)
    config = arguments.create_engine_config()
    with set_current_vllm_config(config), mock.patch.object(ernie45_moe, "Attention", CausalAttention):
        distributed.init_distributed_environment(1, 0, exchange.with_name("store").as_uri(), 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
        model = ernie_mtp.ErnieMTP(vllm_config=config)
        model.load_weights(load_file(folder / "model.safetensors").items())
        next_ids, hidden = torch.load(exchange)
        torch.save(model.compute_logits(model(next_ids, torch.arange(len(next_ids)), hidden)), exchange)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
