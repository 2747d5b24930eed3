"""Small checkpoints of each family, written and run by transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import rms_norm
from transformers import AutoConfig, AutoModelForCausalLM

from hycore.models import Model

# All widths differ, and the heads do not add up to the hidden size, so that a mix-up cannot fit.
SMALL = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "eos_token_id": None,
    "pad_token_id": None,
}
HY3, ERNIE, DENSE_ERNIE = "hy_v3", "ernie4_5_moe", "ernie4_5"
EXPERTS = {
    HY3: {"num_experts": 12, "num_experts_per_tok": 4, "moe_intermediate_size": 96},
    ERNIE: {"moe_num_experts": 12, "moe_k": 3, "moe_intermediate_size": 96},
    DENSE_ERNIE: {},
}
both_families = pytest.mark.parametrize("family", [HY3, ERNIE])


def small_config(family=HY3, **changes):
    return {"model_type": family, **SMALL, **EXPERTS[family], **changes}


def random_oracle(family=HY3, seed=1, **changes):
    """An FP32 model in which every tensor is random, and exact in BF16 unless it is the router's bias."""
    config = AutoConfig.for_model(**small_config(family, **changes))
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.eval().requires_grad_(False).state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("bias"):  # ERNIE's is large and nearly constant, as in the real model
            tensor.copy_(0.1 * noise if family == HY3 else 40 + 0.02 * noise)
        else:
            tensor.copy_(
                (1 + 0.3 * noise if tensor.dim() == 1 else noise / tensor.shape[-1] ** 0.5).bfloat16()
            )
    return model


class DraftOracle:
    """An MTP head for an oracle. transformers has none, so its block is a whole model of one layer."""

    def __init__(self, trunk, index=0, **changes):
        self.trunk, self.index, self.hy3 = trunk, index, trunk.config.model_type == HY3
        shape = changes | {"num_hidden_layers": 1, "seed": 100 + 10 * changes.get("seed", 1) + index}
        if self.hy3:
            self.block = random_oracle(HY3, mlp_layer_types=["sparse"], **shape)
        else:
            self.block = random_oracle(DENSE_ERNIE, **shape)
            self.block.model.norm.weight.copy_(trunk.model.norm.weight)
        generator = torch.Generator().manual_seed(index)
        self.embedding_gain, self.hidden_gain = 1 + 0.3 * torch.randn(2, 128, generator=generator)
        self.projection = torch.randn(128, 256, generator=generator) / 16

    def add_to(self, folder):
        """Write its tensors into a checkpoint, under their published names."""
        self.block.save_pretrained(folder / "block")
        block = load_file(folder / "block" / "model.safetensors")
        if self.hy3:
            layer = f"model.layers.{self.trunk.config.num_hidden_layers + self.index}"
            names = [f"{layer}.{x}.weight" for x in ("enorm", "hnorm", "eh_proj")]
            tensors = {f"{layer}.final_layernorm.weight": block["model.norm.weight"]}
        else:
            layer, tensors = f"model.mtp_block.{self.index}", {}
            names = [f"model.mtp_{x}.{self.index}.weight" for x in ("emb_norm", "hidden_norm", "linear_proj")]
        tensors |= zip(names, (self.embedding_gain, self.hidden_gain, self.projection), strict=True)
        tensors |= {
            name.replace("model.layers.0", layer): x for name, x in block.items() if ".layers." in name
        }
        edit_tensors(folder, tensors)
        edit_config(folder, num_nextn_predict_layers=self.index + 1)

    def states(self, next_ids, hidden, zero_first=False):
        embeds = self.trunk.model.embed_tokens(torch.tensor(next_ids))
        embeds[0] *= not zero_first
        halves = (embeds, self.embedding_gain), (hidden, self.hidden_gain)
        joined = torch.cat([rms_norm(x, (128,), gain, 1e-5) for x, gain in halves], -1)
        return self.block.model(inputs_embeds=(joined @ self.projection.T)[None]).last_hidden_state[0]

    def trunk_states(self, ids):
        return self.trunk.model(torch.tensor([ids])).last_hidden_state[0]

    def logits(self, ids, **options):
        return self.trunk.lm_head(self.states(ids[1:], self.trunk_states(ids[:-1]), **options))

    def chained_logits(self, ids, drafts):
        """The logits behind each of the drafts that follow `ids`. The head is fed its own output."""
        hidden = self.trunk_states(ids[:-1])
        for count in range(len(drafts)):
            hidden = torch.cat([hidden, self.states(ids[1:] + drafts[:count], hidden)[-1:]])
        return self.trunk.lm_head(hidden[-len(drafts) :])


def oracle_logits(oracle, ids):
    if isinstance(oracle, Model):
        return oracle.logits(ids)
    with torch.no_grad():
        return oracle(torch.tensor([ids], device=oracle.device)).logits[0].float().cpu()


def greedy(oracle, prompt, count, **options):
    ids = torch.tensor([prompt])
    output = oracle.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options
    )
    return output[0, len(prompt) :].tolist()


def median_error(logits, exact):
    """The typical token's relative error. A median leaves out the few where rounding flips an expert."""
    return ((logits.cpu() - exact).norm(dim=-1) / exact.norm(dim=-1)).median().item()


def assert_same_logits(model, logits, exact):
    if model.dtype == torch.float32:
        torch.testing.assert_close(logits, exact, rtol=0, atol=1e-4)
    else:  # BF16 rounds by up to 2^-8 some thirty times on the way, which comes to 1 or 2%
        assert median_error(logits, exact) < 0.04


def assert_same_function(model, ours, exact):
    """On several sequences, since through attention one flipped expert moves all later tokens of one."""
    sequences = [random_ids(length) for length in (5, 9, 10, 11, 12, 13, 14, 18)]
    assert_same_logits(model, *(torch.cat([logits(ids) for ids in sequences]) for logits in (ours, exact)))


def assert_greedy(model, oracle, prompts, outputs):
    """Each token is the oracle's choice after the same text. In 16 bits a near tie may go either way."""
    agreed = torch.cat([
        oracle_logits(oracle, prompt + output.token_ids[:-1])[len(prompt) - 1 :].argmax(-1)
        == torch.tensor(output.token_ids)
        for prompt, output in zip(prompts, outputs, strict=True)
    ])  # fmt: skip
    assert agreed.float().mean() >= (1 if model.dtype == torch.float32 else 0.8)


def random_ids(length, vocab_size=SMALL["vocab_size"]):
    return torch.randint(vocab_size, (length,)).tolist()


def edit_config(folder, file="config.json", **changes):
    path = folder / file
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def read_tensors(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def edit_tensors(folder, changes):
    """Add or replace tensors of a checkpoint in one file. None removes one."""
    tensors = read_tensors(folder) | changes
    kept = {name: tensor.contiguous().clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")
