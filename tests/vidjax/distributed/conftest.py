import pytest

from tests.helpers import wide_method


@pytest.fixture(scope="session")
def replicated_run(cache_directory, tmp_path_factory):
    """The wide method, trained on this process's one device."""
    return wide_method.train(tmp_path_factory.mktemp("replicated")).path
