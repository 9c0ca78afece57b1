import pytest

import vidjax
from tests.helpers.youtube8m import make_quick_config


@pytest.fixture(scope="session")
def moe_run(cache_directory, shards, tmp_path_factory):
    """A trained mixture of experts. Tests must not modify the run."""
    config = make_quick_config("yt8m_moe", optimizer__learning_rate=1.0, model__noise=0.2)
    return vidjax.train(config, shards, tmp_path_factory.mktemp("moe"))


@pytest.fixture(scope="session")
def dbof_run(cache_directory, shards, tmp_path_factory):
    """A trained Deep Bag of Frames. Tests must not modify the run."""
    config = make_quick_config("yt8m_dbof:small", model__width=64, model__hidden=32, steps=150)
    config.optimizer.learning_rate = 0.02
    config.model.dropout_rate = 0.1
    return vidjax.train(config, shards, tmp_path_factory.mktemp("dbof"))
