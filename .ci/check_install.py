"""Checks that vidjax is imported from the expected directory, with all of its files and recipes.

python - CHECKOUT IMPORT_DIRECTORY < .ci/check_install.py
"""

import importlib
import subprocess
import sys
from pathlib import Path

import vidjax


def list_files(directory: Path) -> set[Path]:
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory) for path in paths if "__pycache__" not in path.parts}


def main() -> None:
    checkout, import_directory = (Path(argument).resolve() for argument in sys.argv[1:])
    for package in "vidjax", "data_pipelines":
        package_directory = Path(importlib.import_module(package).__path__[0]).resolve()
        assert package_directory == import_directory / package, package_directory
        missing_files = list_files(checkout / package) - list_files(package_directory)
        assert not missing_files, f"pyproject.toml does not package {package}'s {missing_files}."

    recipes = vidjax.recipes()
    recipe_directory = Path(recipes[0]["file"]).parent
    assert list_files(recipe_directory) == list_files(checkout / "configs"), recipe_directory
    for recipe in recipes:
        vidjax.load_config(recipe["recipe"])
    importlib.import_module("vidjax.recipes.transrank")
    assert vidjax.recipes() == recipes, "Importing a recipe replaced the function vidjax.recipes."
    subprocess.run(["vidjax", "recipes"], check=True, stdout=subprocess.DEVNULL)
    print(f"In {Path.cwd()}: {len(recipes)} recipes from {recipe_directory}")


if __name__ == "__main__":
    main()
