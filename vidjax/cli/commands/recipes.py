"""The `recipes`, `models` and `config` subcommands."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

import vidjax
from vidjax.cli import output
from vidjax.cli.options import (
    CONFIG_OVERRIDES_HELP,
    RECIPE_HELP,
    add_subcommand,
    get_config_overrides,
)
from vidjax.cli.parser import Parser


def add_subcommands(parser: Parser) -> None:
    """Adds `recipes`, `models` and `config`.

    Args:
        parser: The top-level parser.
    """
    add_subcommand(
        parser,
        "recipes",
        _run_recipes,
        summary="List the built-in recipes and their variants.",
        print_result=output.print_recipes,
    )
    add_subcommand(
        parser,
        "models",
        _run_models,
        summary="List the pre-trained models, with their size, license and cost.",
        print_result=_print_models,
    )
    config = add_subcommand(
        parser,
        "config",
        _run_config,
        summary="Print a recipe's config, after its variants and any overrides.",
        print_result=output.print_config,
    )
    config.epilog = CONFIG_OVERRIDES_HELP
    config.accepts_config_overrides = True
    config.add_argument("recipe", metavar="RECIPE", help=RECIPE_HELP)


def _run_recipes(_: Namespace) -> object:
    return vidjax.recipes()


def _run_models(_: Namespace) -> object:
    return vidjax.list_pretrained_models()


def _print_models(models: Sequence[Mapping[str, Any]]) -> None:
    template = (
        "{model}  ({license}, {download_mb:,} MB, {parameters_millions} million parameters, "
        "{gflops_per_video:,} GFLOPs per video)\n    {summary}"
    )
    for model in models:
        print(template.format_map(model))


def _run_config(arguments: Namespace) -> object:
    return vidjax.config(arguments.recipe, get_config_overrides(arguments))
