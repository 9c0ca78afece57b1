"""The `export` subcommand."""

from argparse import Namespace

import vidjax
from vidjax.cli.options import MODEL_HELP, WEIGHTS_HELP, add_subcommand
from vidjax.cli.parser import Parser


def add_subcommands(parser: Parser) -> None:
    """Adds `export`.

    Args:
        parser: The top-level parser.
    """
    export = add_subcommand(
        parser,
        "export",
        _run_export,
        summary="Export a model's weights, config and standalone functions.",
    )
    export.add_argument("run", metavar="RUN", help=MODEL_HELP)
    export.add_argument(
        "out", metavar="OUT", help="The output directory. An earlier export in it is replaced."
    )
    export.add_argument("--weights", metavar="FILE", help=WEIGHTS_HELP)


def _run_export(arguments: Namespace) -> object:
    return vidjax.export(arguments.run, arguments.out, arguments.weights)
