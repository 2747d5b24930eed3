import re
from pathlib import Path

import torch

import hycore


def test_the_example_runs():
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], names)
    arguments = (names[name].cpu() for name in ("x", "gate_up", "down", "weights", "ids"))
    expected = hycore.reference.fused_experts(*arguments).float()
    assert (names["y"].cpu() - expected).norm() < torch.finfo(torch.bfloat16).eps * expected.norm()
