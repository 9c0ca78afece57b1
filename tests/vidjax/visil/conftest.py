import pytest

from tests.helpers.visil import make_small_model, write_resnet_weights


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    return write_resnet_weights(tmp_path_factory.mktemp("weights") / "resnet.safetensors")


@pytest.fixture(scope="session")
def model(cache_directory, weights):
    return make_small_model(weights)
