import pytest
import torch


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Each test runs on the reference path, and again on the kernels."""
    if request.param == "cuda":
        request.getfixturevalue("hopper")
    return torch.device(request.param)


@pytest.fixture
def hopper():
    """For tests that mean nothing without the kernels."""
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return torch.device("cuda")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
