"""Installs the stored fixtures in a temporary directory. Release 0.1.0 imports this file too."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import flax.linen as nn
import huggingface_hub.constants
import pytest

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
EXPECTED_OUTPUTS_PATH = Path(__file__).parent / "expected_outputs.json"
GENERATION_DIRECTORY = Path("/tmp/vidjax-fixtures")
"""The prefix of every absolute path in the fixtures."""
_MODIFICATION_TIME = 1_700_000_000


class TinyInception(nn.Module):
    """Replaces Inception-v3, whose weights are 90 MB and whose width is not configurable."""

    @nn.compact
    def __call__(self, images):
        return nn.relu(nn.Conv(8, (5, 3), 16, name="conv")(images)).mean((1, 2))


def reset_modification_times(directory):
    """Prepared directories and indexes store their sources' mtimes, which Git does not keep."""
    for path in directory.rglob("*"):
        os.utime(path, (_MODIFICATION_TIME, _MODIFICATION_TIME))


def install_fixtures(directory):
    """Copies the fixtures to `directory`, as if they had been generated there."""
    shutil.copytree(FIXTURE_DIRECTORY, directory, dirs_exist_ok=True)
    for path in [*directory.rglob("*.json"), *directory.rglob("*.jsonl")]:
        content = path.read_bytes()
        path.write_bytes(content.replace(bytes(GENERATION_DIRECTORY), bytes(directory)))
    reset_modification_times(directory)


@contextlib.contextmanager
def enter_workspace(directory, extractor_module):
    """Makes `directory` current, with its `cache/weights` as the only source of image weights.

    `extractor_module` is the module that uses Inception-v3. Its path differs between releases.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("VIDJAX_CACHE", str(directory / "cache"))
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        patch.setattr(extractor_module, "InceptionV3", TinyInception)
        yield


def read_expected_outputs(section):
    """Returns the release's "scenarios", "recipes" or "signatures"."""
    return json.loads(EXPECTED_OUTPUTS_PATH.read_text())[section]
