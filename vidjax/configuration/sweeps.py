"""Expands a sweep file into its runs. docs/guides/sweeps.md describes the format."""

import itertools
import math
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple

from data_pipelines.common.errors import InputError, check_choice, make_not_found_error
from data_pipelines.storage import cache, filesystem
from data_pipelines.storage.paths import is_local
from vidjax.configuration.overrides import format_config_value
from vidjax.configuration.recipes import get_recipe_directory, split_variants

MAX_RUN_COUNT = 10_000
FROM_SCRATCH = "scratch"
"""The value of `init` for a run without a warm start."""

_MAX_NAME_LENGTH = 150
_TRUNCATED_NAME_LENGTH = 130
_INHERITED_KEYS = ("seed", "data.split")
_STAGE_KEY_TYPES: dict[str, type | UnionType] = {
    "config": str | list,
    "data": str,
    "init": str | list,
    "set": dict,
    "cases": dict,
    "vary": dict,
}


class Job(NamedTuple):
    """One run of a sweep.

    Attributes:
        name: The name of the run's directory, unique within the sweep.
        stage: The name of the stage's table in the sweep file.
        recipe: The recipe's name or path, with its variants.
        overrides: Config values by dotted key, as command-line text.
        varied_keys: The keys that the sweep varies for this run.
        data: The stage's data path, if the sweep file sets one.
        init: The job of an earlier stage or the run directory to start from, if any.
    """

    name: str
    stage: str
    recipe: str
    overrides: dict[str, str]
    varied_keys: frozenset[str]
    data: str | None
    init: "Job | str | None"

    @property
    def is_adaptation(self) -> bool:
        """Whether the job runs `adapt` on its `init` instead of training."""
        return split_variants(self.recipe)[0] == "adapt"


def find_sweep_file(name: str) -> Path:
    """Returns the path of a sweep file.

    Args:
        name: A built-in sweep's name, or the path of a TOML file.

    Raises:
        InputError: If there is no such sweep or file.
    """
    if not name.lower().endswith(".toml") and os.sep not in name:
        built_in_paths = {
            path.stem: path for path in sorted(get_recipe_directory().glob("sweeps/*.toml"))
        }
        check_choice("sweep", name, built_in_paths)
        return built_in_paths[name]
    if not (path := Path(name).expanduser()).is_file():
        raise make_not_found_error("sweep file", path)
    return path


def read_sweep(path: Path) -> list[Job]:
    """Returns a sweep's jobs, each after the job that it starts from.

    Args:
        path: The TOML file. The relative paths in it are resolved against its directory.

    Raises:
        InputError: If the file is invalid, or has no runs, duplicate runs or too many runs.
    """
    try:
        stages = tomllib.loads(filesystem.read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    jobs: list[Job] = []
    for stage_name, stage in stages.items():
        try:
            _check_stage(stage)
            stage_jobs = list(_expand_stage(stage_name, stage, jobs, path.absolute().parent))
            if not stage_jobs:
                raise InputError("None of its seeds or splits matches one of its init stage's.")
            jobs += stage_jobs
        except InputError as error:
            raise InputError(f"{path}, [{stage_name}]: {error}") from None
    names = [job.name.casefold() for job in jobs]
    if not jobs or len(set(names)) < len(names):
        raise InputError(f"{path} has no runs, or has a duplicate run. See docs/guides/sweeps.md.")
    return jobs


def _check_stage(stage: object) -> None:
    if not isinstance(stage, dict):
        raise InputError("Every key must be inside a stage's table, such as [pretrain].")
    for key, value in stage.items():
        check_choice("key", key, _STAGE_KEY_TYPES)
        has_valid_items = not isinstance(value, list) or (
            value and all(isinstance(item, str) for item in value)
        )
        has_valid_cases = key != "cases" or (
            isinstance(value, dict) and all(isinstance(case, dict) for case in value.values())
        )
        if not (isinstance(value, _STAGE_KEY_TYPES[key]) and has_valid_items and has_valid_cases):
            is_table = _STAGE_KEY_TYPES[key] is dict
            expected_type = "a table of config values" if is_table else "a quoted string"
            raise InputError(f"{'Each case' if key == 'cases' else key} must be {expected_type}.")
    if "config" not in stage:
        raise InputError('A stage needs a recipe, as in config = "transrank".')


def _expand_stage(
    stage_name: str, stage: dict[str, Any], earlier_jobs: list[Job], base_directory: Path
) -> Iterator[Job]:
    """Yields a job for each combination of the stage's recipes, inits, cases and varied values."""
    recipes = _to_list(stage["config"])
    parents = _find_parents(_to_list(stage.get("init", FROM_SCRATCH)), earlier_jobs, base_directory)
    cases = stage.get("cases") or {"": {}}
    grid = {key: _to_list(values) for key, values in _flatten_table(stage.get("vary", {})).items()}
    if empty_keys := [key for key in grid if not grid[key]]:
        raise InputError(f"vary.{empty_keys[0]} has no values.")
    axes: list[list[Any]] = [recipes, parents, list(cases), *grid.values()]
    if len(earlier_jobs) + math.prod(map(len, axes)) > MAX_RUN_COUNT:
        raise InputError(f"A sweep has at most {MAX_RUN_COUNT:,} runs.")
    data = _resolve_path(stage["data"], base_directory) if "data" in stage else None

    for recipe, (parent_name, parent), case_name, *values in itertools.product(*axes):
        grid_values = dict(zip(grid, values, strict=True))
        case_values = _flatten_table(cases[case_name])
        config_values = _flatten_table(stage.get("set", {})) | case_values | grid_values
        overrides = {key: format_config_value(value) for key, value in config_values.items()}
        if "data.subset" in overrides:
            overrides["data.subset"] = _resolve_path(overrides["data.subset"], base_directory)
        # A job inherits its parent's seed, and on the same data also its split. If both stages vary
        # one of these keys, only equal values are combined.
        paired_values = {}
        inherited_values = {}
        if isinstance(parent, Job):
            for key in _INHERITED_KEYS:
                if key not in parent.overrides:
                    continue
                if key in parent.varied_keys:
                    paired_values[key] = parent.overrides[key]
                if key == "seed" or data == parent.data:
                    inherited_values[key] = parent.overrides[key]
        if any(key in grid and overrides[key] != text for key, text in paired_values.items()):
            continue
        name_components = [stage_name, Path(recipe).name if len(recipes) > 1 else "", case_name]
        name_components += [
            f"{key.split('.')[-1]}={format_config_value(value)}"
            for key, value in grid_values.items()
            if key not in paired_values
        ]
        if "init" in stage:
            name_components.append(f"from_{parent_name}")
        inherited_varied_keys = paired_values.keys() & inherited_values.keys()
        yield Job(
            name=_make_job_name(name_components),
            stage=stage_name,
            recipe=_resolve_path(recipe, base_directory) if ".py" in recipe else recipe,
            overrides=inherited_values | overrides,
            varied_keys=frozenset([*grid_values, *case_values, *inherited_varied_keys]),
            data=data,
            init=parent,
        )


def _find_parents(
    init_names: list[str], earlier_jobs: list[Job], base_directory: Path
) -> list[tuple[str, Job | str | None]]:
    """Returns the name and `Job.init` of each starting point that a stage's `init` lists."""
    earlier_stages = dict.fromkeys(job.stage for job in earlier_jobs)
    parents: list[tuple[str, Job | str | None]] = []
    for init in init_names:
        if init != FROM_SCRATCH and os.sep not in init:
            check_choice("earlier stage", init, [*earlier_stages, FROM_SCRATCH])
        if init in earlier_stages:
            parents += [(job.name, job) for job in earlier_jobs if job.stage == init]
        else:
            run_path = None if init == FROM_SCRATCH else _resolve_path(init, base_directory)
            parents.append((os.path.basename(init.rstrip(os.sep)), run_path))
    return parents


def _make_job_name(components: list[str]) -> str:
    """Joins `components` into a valid directory name. A long name ends in a fingerprint."""
    name = re.sub(r"[^\w=.-]+", "_", "-".join(filter(None, components))).lstrip(".")
    if len(name) <= _MAX_NAME_LENGTH:
        return name
    return f"{name[:_TRUNCATED_NAME_LENGTH]}-{cache.compute_fingerprint(name)}"


def _resolve_path(path: str, base_directory: Path) -> str:
    return os.path.join(base_directory, os.path.expanduser(path)) if is_local(path) else path


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _flatten_table(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            values |= _flatten_table(value, f"{prefix}{key}.")
        else:
            values[prefix + key] = value
    return values
