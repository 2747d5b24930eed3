import pytest
import torch
from torch.testing import assert_close
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from hycore.generation.sampling import RandomSampler, Sampling


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (7, 1), (0, 0.8), (20, 0.6), (1000, 0.01)])
def test_probabilities_equal_those_of_transformers(top_k, top_p, device):
    logits = expected = 2 * torch.randn(9, 300)
    for warper in TemperatureLogitsWarper(0.7), TopKLogitsWarper(top_k or 300), TopPLogitsWarper(top_p):
        expected = warper(None, expected)
    assert_close(Sampling(0.7, top_k, top_p).probabilities(logits.to(device)).cpu(), expected.softmax(-1))


@pytest.mark.parametrize("sampling", [Sampling(1.0), Sampling(0.8, top_k=4, top_p=0.9)], ids=["plain", "cut"])
def test_verified_drafts_have_the_distribution_of_the_trunk(sampling, device):
    rows, trunk = 100_000, torch.randn(3, 6).to(device)
    head = trunk + torch.randn(3, 6).to(device)
    sampler = RandomSampler(sampling, rows, 2, 6, torch.Generator(device).manual_seed(0))
    sampler.refresh()
    drafts = torch.stack([sampler.draft(head[i].expand(rows, 6), i) for i in range(2)], 1)
    tokens, accepted = sampler.verify(trunk.expand(rows, 3, 6), drafts)

    wanted, proposed = sampling.probabilities(trunk), sampling.probabilities(head)
    for position, p in enumerate(wanted):
        reached = tokens[accepted >= position, position]
        shares = reached.bincount(minlength=6) / len(reached)
        assert (
            (shares - p).abs() <= 5 * (p * (1 - p) / len(reached)).sqrt() + 1e-6
        ).all()  # 5 standard errors
    best_possible = wanted[0].minimum(proposed[0]).sum().item()
    assert (accepted > 0).float().mean().item() == pytest.approx(best_possible, abs=0.01)
