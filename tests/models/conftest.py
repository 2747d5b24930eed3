import shutil

import pytest
from hy3_oracle import random_oracle


@pytest.fixture(scope="session")
def oracle():
    return random_oracle()


@pytest.fixture(scope="session")
def checkpoint(oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hy3")
    oracle.save_pretrained(folder)
    return folder


@pytest.fixture
def editable(checkpoint, tmp_path):
    """A copy of the checkpoint that a test may change."""
    return shutil.copytree(checkpoint, tmp_path / "copy")
