"""The `prepare` and `extract` subcommands, which convert videos to records."""

from argparse import Namespace

import vidjax
from vidjax.cli.options import (
    DATA_FORMATS_HELP,
    DATA_OPTIONS,
    add_holdout_option,
    add_subcommand,
    get_explicit_options,
)
from vidjax.cli.parser import Parser

_EXTRACT_DATA_OPTIONS = ("fps", "split", "subset")
_OUTPUT_HELP = "The output directory. If it exists, only new and changed videos are processed."


def add_subcommands(parser: Parser) -> None:
    """Adds `prepare` and `extract`.

    Args:
        parser: The top-level parser.
    """
    prepare = add_subcommand(
        parser,
        "prepare",
        _run_prepare,
        summary="Decode videos into TFRecords of JPEG frames.",
        data_options=DATA_OPTIONS,
    )
    prepare.add_argument("videos", metavar="VIDEOS", help=f"{DATA_FORMATS_HELP}.")
    prepare.add_argument("out", metavar="OUT", help=_OUTPUT_HELP)
    prepare.add_argument(
        "--short_side",
        type=int,
        metavar="PIXELS",
        help="The maximum short side of the stored frames, in pixels. Default: 128.",
    )
    prepare.add_argument(
        "--workers",
        type=int,
        help="The number of videos to decode in parallel. Default: one per CPU core.",
    )
    prepare.add_argument(
        "--beam",
        nargs="?",
        const=(),
        metavar="OPTIONS",
        help="Decode with Apache Beam, optionally with pipeline options, as in "
        '--beam="--runner=DataflowRunner --project=...". Cannot be combined with --workers. '
        "Default: decode on this machine, without Beam.",
    )
    add_holdout_option(prepare)

    extract = add_subcommand(
        parser,
        "extract",
        _run_extract,
        summary="Extract Inception features from videos into YouTube-8M records.",
        data_options=_EXTRACT_DATA_OPTIONS,
        supports_multi_host=True,
    )
    extract.add_argument("videos", metavar="VIDEOS", help=f"{DATA_FORMATS_HELP}.")
    extract.add_argument("out", metavar="OUT", help=_OUTPUT_HELP)
    extract.add_argument(
        "--pca",
        metavar="DIRECTORY",
        help="An output directory of extract, or a run directory, whose PCA to reuse. "
        "Default: fit a PCA on the training videos.",
    )
    extract.add_argument(
        "--weights",
        metavar="FILE",
        help="A local safetensors file with Inception's weights. Default: download the weights.",
    )
    add_holdout_option(extract)


def _run_prepare(arguments: Namespace) -> object:
    options = get_explicit_options(
        arguments, "short_side", "workers", "beam", "holdout_fraction", *DATA_OPTIONS
    )
    return vidjax.prepare(arguments.videos, arguments.out, **options)


def _run_extract(arguments: Namespace) -> object:
    options = get_explicit_options(
        arguments, "pca", "weights", "holdout_fraction", *_EXTRACT_DATA_OPTIONS
    )
    return vidjax.extract(arguments.videos, arguments.out, **options)
