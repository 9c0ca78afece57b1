"""Generates `fixtures/` and `expected_outputs.json` with the source of release 0.1.0.

    python -m tests.compatibility.generate_fixtures [--outputs_only]

It unpacks the release from Git's history, and runs `release_fixtures.py` inside it.
"""

import argparse
import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.compatibility.workspace import (
    EXPECTED_OUTPUTS_PATH,
    FIXTURE_DIRECTORY,
    GENERATION_DIRECTORY,
)

RELEASE_COMMIT = "a6eb5cd"
_PACKAGE_DIRECTORY = Path(__file__).parent
_CHECKOUT_DIRECTORY = _PACKAGE_DIRECTORY.parents[1]


def unpack_release(directory):
    command = ["git", "archive", RELEASE_COMMIT]
    archive = subprocess.check_output(command, cwd=_CHECKOUT_DIRECTORY)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar_file:
        tar_file.extractall(directory, filter="data")
    (directory / "vidjax/recipes").symlink_to("../configs")  # An installer would map it.


def check_no_local_paths(paths):
    """Raises ValueError if a file contains a path of the machine that generated it."""
    for path in filter(Path.is_file, paths):
        for directory in _CHECKOUT_DIRECTORY, Path(sys.prefix), Path.home():
            if bytes(directory) + b"/" in path.read_bytes():
                raise ValueError(f"{path} contains the local path {directory}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--outputs_only", action="store_true", help="keep the fixtures, and record the scenarios"
    )
    outputs_only = parser.parse_args().outputs_only
    GENERATION_DIRECTORY.mkdir()
    try:
        unpack_release(release_directory := GENERATION_DIRECTORY / "release")
        package_copy = release_directory / "tests/compatibility"
        ignored_names = ["__pycache__", *([] if outputs_only else [FIXTURE_DIRECTORY.name])]
        shutil.copytree(
            _PACKAGE_DIRECTORY, package_copy, ignore=shutil.ignore_patterns(*ignored_names)
        )
        environment = os.environ | {
            "PYTHONPATH": str(release_directory),
            "JAX_PLATFORMS": "cpu",
            "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0",  # An export would store source paths.
        }
        command = [sys.executable, "-m", "tests.compatibility.release_fixtures"]
        subprocess.run(command, cwd=release_directory, env=environment, check=True)
        new_fixtures = package_copy / FIXTURE_DIRECTORY.name
        new_outputs = package_copy / EXPECTED_OUTPUTS_PATH.name
        check_no_local_paths([new_outputs, *new_fixtures.rglob("*")])
        shutil.rmtree(FIXTURE_DIRECTORY, ignore_errors=True)
        shutil.copytree(new_fixtures, FIXTURE_DIRECTORY)
        shutil.copy(new_outputs, EXPECTED_OUTPUTS_PATH)
    finally:
        shutil.rmtree(GENERATION_DIRECTORY)


if __name__ == "__main__":
    main()
