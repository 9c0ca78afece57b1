"""Pytest hooks and the fixtures that all test packages share."""

import functools
import os
from pathlib import Path

import fsspec
import pytest
from etils import epath
from hypothesis import settings

import vidjax
from data_pipelines.common.logging import show_progress
from data_pipelines.storage import filesystem
from data_pipelines.synthetic.youtube8m import write_shards
from tests.helpers import compilation_cache
from tests.helpers.fake_gcs import FakeGcsServer
from tests.helpers.recipes import (
    SHALLOW_BACKBONE,
    make_shallow_config,
    make_tiny_config,
    write_mixed_videos,
    write_moving_videos,
)
from vidjax.models import BACKBONES, ResNet3D

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    compilation_cache.disable_optimizations()
    compilation_cache.share_compilation_cache(config)


def pytest_collection_modifyitems(items):
    """Starts the slow files first, so that the xdist workers finish at about the same time."""
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


@pytest.fixture
def optimized_compilation():
    """Enables XLA optimizations, for a test that depends on a program's speed or structure."""
    with compilation_cache.enable_optimizations():
        yield


@pytest.fixture(scope="session", autouse=True)
def cache_directory(tmp_path_factory):
    """A temporary VIDJAX_CACHE, so that tests never use the user's cache."""
    directory = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VIDJAX_CACHE", str(directory))
        yield directory


@pytest.fixture(scope="session", autouse=True)
def gcs_server():
    """A fake GCS server.

    It is always active, so that no gs:// path reaches another host. It has session scope, since
    clients read its address only once.
    """
    with FakeGcsServer() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})
        yield server
        server.shutdown()


@pytest.fixture
def bucket(gcs_server):
    """The fake GCS server, with gs://mock emptied and its request counters reset."""
    gcs_server.objects.clear()
    gcs_server.requests.clear()
    gcs_server.latency = 0.01
    gcs_server.bytes_sent = 0
    filesystem.invalidate_listings("gs://mock")
    return gcs_server


@pytest.fixture(autouse=True)
def reset_progress_display():
    """Disables progress output, which the command line enables for the whole process."""
    yield
    show_progress(False)


@pytest.fixture(scope="session")
def real_data_directory():
    """The directory of real test data. Skips the test if VIDJAX_TEST_DATA is unset."""
    if not os.environ.get("VIDJAX_TEST_DATA"):
        pytest.skip("VIDJAX_TEST_DATA is not set to the directory of real test data")
    return Path(os.environ["VIDJAX_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def mixed_format_videos(tmp_path_factory):
    """A directory of labeled videos of various sizes, lengths and frame rates."""
    return write_mixed_videos(tmp_path_factory.mktemp("videos"))


@pytest.fixture(scope="session")
def tiny_run(cache_directory, mixed_format_videos, tmp_path_factory):
    """A two-step TransRank run. It is shared, so tests must not modify it."""
    config = make_tiny_config("transrank:small", log_every=1)
    return vidjax.train(config, mixed_format_videos, tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="session", autouse=True)
def shallow_backbone():
    """Registers SHALLOW_BACKBONE."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BACKBONES, SHALLOW_BACKBONE, functools.partial(ResNet3D, "basic", (1, 1)))
        yield


@pytest.fixture(scope="session")
def moving_videos(tmp_path_factory):
    """A directory of videos in three classes that differ only in motion."""
    return write_moving_videos(tmp_path_factory.mktemp("moving"))


@pytest.fixture(scope="session")
def classifier_run(cache_directory, moving_videos, tmp_path_factory):
    """A classifier trained on `moving_videos`. It is shared, so tests must not modify it."""
    config = make_shallow_config("finetune", steps=300, batch_size=8, model__width=8, eval__crops=3)
    config.optimizer.learning_rate = 0.01
    config.eval.every = 0
    return vidjax.train(config, moving_videos, tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """A directory of 400 training and 80 validation videos, at both record levels."""
    directory = tmp_path_factory.mktemp("shards")
    write_shards(
        epath.Path(directory),
        (400, 80),
        class_count=8,
        feature_dims=(32, 8),
        frame_count_range=(3, 18),
    )
    return directory
