import pytest
import torch

from hycore.checkpoint.upload import copy_into


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "stored"),
    [((5000, 4100),) * 2, ((2, 3000, 3000),) * 2, ((300_000,),) * 2, ((3, 300_000), (300_000,)), ((), ())],
    ids=["several pieces", "rows larger than a piece", "vector", "repeated", "scalar"],
)
def test_a_strided_source_reaches_a_strided_target(device, shape, stored, dtype):
    source = torch.randn(*stored, 2)[..., 0]
    both = torch.zeros(*shape, 2, dtype=dtype, device=device)
    copy_into(both[..., 1], source)
    assert torch.equal(both[..., 1].cpu(), source.to(dtype).expand(shape))
    assert not both[..., 0].any()
