"""Each subcommand's options, and its call into the Python API. No module here imports JAX."""

import vidjax
from vidjax.cli.commands import adapt, data, experiments, export, predict, recipes, search, train
from vidjax.cli.parser import Parser


def make_parser() -> Parser:
    """Returns the top-level parser, with every subcommand."""
    parser = Parser(prog="vidjax", description="Learn from video with JAX.")
    parser.add_argument("--version", action="version", version=f"vidjax {vidjax.__version__}")
    for module in train, predict, data, search, adapt, experiments, recipes, export:
        module.add_subcommands(parser)
    return parser
