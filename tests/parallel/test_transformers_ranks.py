"""The transformers adapter under transformers' own tensor and expert parallelism."""

import pytest
import torch
import torch.distributed as dist
from operator_calls import Calls
from oracles import both_families, oracle_logits, random_ids
from rank_pool import layout
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from hycore.integrations.transformers import accelerate


def accelerated_logits(parallel, folder, ids):
    sharing = DistributedConfig(tp_size=dist.get_world_size(), enable_expert_parallel=parallel.ep > 1)
    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=sharing)
    accelerate(model)
    with Calls() as calls:
        return oracle_logits(model, ids), calls.counts["fused_experts"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would want a GPU for each rank")
@pytest.mark.parametrize("parallel", [layout(tp=2), layout(ep=2)], ids=["tp2", "ep2"])
@both_families
def test_ranks_give_the_logits_of_one(pool, written, family, parallel):
    folder, ids = written(family), random_ids(20)
    expected = oracle_logits(AutoModelForCausalLM.from_pretrained(folder), ids)
    for logits, calls in pool.run(accelerated_logits, parallel, folder, ids):
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
        assert calls == 2
