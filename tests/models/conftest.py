import shutil
from functools import cache

import pytest
from oracles import HY3, DraftOracle, random_oracle


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Makes an oracle and its checkpoint, with a draft head, once for each set of arguments."""

    @cache
    def save(family, **changes):
        oracle, folder = random_oracle(family, **changes), tmp_path_factory.mktemp(family)
        oracle.save_pretrained(folder)
        draft = DraftOracle(oracle, **changes)
        draft.add_to(folder)
        return oracle, folder, draft

    return save


@pytest.fixture
def family():
    """Hy3, unless a test has the parameter."""
    return HY3


@pytest.fixture
def oracle(saved, family):
    return saved(family)[0]


@pytest.fixture
def checkpoint(saved, family):
    return saved(family)[1]


@pytest.fixture
def draft_oracle(saved, family):
    return saved(family)[2]


@pytest.fixture
def editable(checkpoint, tmp_path):
    """A copy of the checkpoint that a test may change."""
    return shutil.copytree(checkpoint, tmp_path / "copy")
