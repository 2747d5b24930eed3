import pytest
import torch

MARKERS = {
    "gpu": "runs on the GPU; added to every test that uses `hopper`, or `device` as cuda",
    "heavy": "needs gigabytes, many repetitions or compilation",
    "sanitize": "small, and with the others reaches every kernel: give compute-sanitizer 'gpu and sanitize'",
}


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_itemcollected(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if "hopper" in item.fixturenames or params.get("device") == "cuda":
        item.add_marker("gpu")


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
