import pytest
import torch
from torch.testing import assert_close
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from hycore.generation.sampling import RandomSampler, Sampling


@pytest.mark.parametrize("min_p", [0, 0.2, 1])
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (7, 1), (0, 0.8), (20, 0.6), (1000, 0.01)])
def test_probabilities_equal_those_of_transformers(top_k, top_p, min_p, device):
    logits = expected = 2 * torch.randn(9, 300)
    cuts = TopKLogitsWarper(top_k or 300), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)
    for warper in TemperatureLogitsWarper(0.7), *cuts:
        expected = warper(None, expected)
    sampling = Sampling(0.7, top_k, top_p, min_p)
    assert_close(sampling.probabilities(logits.to(device)).cpu(), expected.softmax(-1))


def assert_drawn_from(tokens, p):
    """Within five standard errors."""
    shares = tokens.bincount(minlength=len(p)) / len(tokens)
    assert ((shares - p).abs() <= 5 * (p * (1 - p) / len(tokens)).sqrt() + 1e-6).all()


@pytest.mark.parametrize(
    "sampling",
    [Sampling(0.5), Sampling(2, 4), Sampling(1, 0, 0.7), Sampling(3, 5, 0.6), Sampling(2, min_p=0.5)],
)
def test_chosen_tokens_have_those_probabilities(sampling, device):
    rows, logits = 100_000, torch.randn(8).to(device)
    sampler, tokens = RandomSampler(sampling, rows, 0, 8, device), torch.empty(rows).long().to(device)
    sampler.refresh(torch.Generator(device).manual_seed(0))
    sampler.choose(logits.expand(rows, 8), slice(None), tokens)
    assert_drawn_from(tokens, sampling.probabilities(logits))


@pytest.mark.parametrize("sampling", [Sampling(1.0), Sampling(0.8, top_k=4, top_p=0.9)], ids=["plain", "cut"])
def test_verified_drafts_have_the_distribution_of_the_trunk(sampling, device):
    rows, trunk = 100_000, torch.randn(3, 6).to(device)
    head = trunk + torch.randn(3, 6).to(device)
    sampler, drafts = RandomSampler(sampling, rows, 2, 6, device), torch.empty(rows, 2).long().to(device)
    sampler.refresh(torch.Generator(device).manual_seed(0))
    for i in range(2):
        sampler.draft(head[i].expand(rows, 6), i, drafts[:, i])
    tokens, accepted = sampler.verify(trunk.expand(rows, 3, 6), drafts)

    wanted, proposed = sampling.probabilities(trunk), sampling.probabilities(head)
    for position, p in enumerate(wanted):
        assert_drawn_from(tokens[accepted >= position, position], p)
    best_possible = wanted[0].minimum(proposed[0]).sum().item()
    assert (accepted > 0).float().mean().item() == pytest.approx(best_possible, abs=0.01)
