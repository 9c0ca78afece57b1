"""The `index`, `search` and `duplicates` subcommands."""

from argparse import Namespace

import vidjax
from data_pipelines.common.errors import InputError
from vidjax.cli import output
from vidjax.cli.options import VIDEOS_HELP, add_subcommand, get_explicit_options
from vidjax.cli.parser import Parser

_EXISTING_INDEX_HELP = "An index directory that `vidjax index` has created."


def add_subcommands(parser: Parser) -> None:
    """Adds `index`, `search` and `duplicates`.

    Args:
        parser: The top-level parser.
    """
    index = add_subcommand(
        parser,
        "index",
        _run_index,
        summary="Create or update a search index of videos.",
        data_options=["fps"],
    )
    index.add_argument(
        "videos", metavar="VIDEOS", nargs="*", help=f"{VIDEOS_HELP} Optional with --prune."
    )
    index.add_argument(
        "index", metavar="INDEX", help="The local index directory to create or update."
    )
    index.add_argument(
        "--prune",
        action="store_true",
        help="Also remove the indexed videos whose whole directory is missing or empty. "
        "Default: keep them.",
    )
    index.add_argument(
        "--head",
        metavar="FILE",
        help="The official ViSiL checkpoint, visil.pth, to use instead of --run. "
        "Requires --whitening.",
    )
    index.add_argument(
        "--whitening", metavar="FILE", help="The official ViSiL PCA file. Requires --head."
    )

    search = add_subcommand(
        parser,
        "search",
        _run_search,
        summary="Find the indexed videos that contain each query clip.",
        data_options=["fps"],
        print_result=output.print_matches,
    )
    search.add_argument("index", metavar="INDEX", help=_EXISTING_INDEX_HELP)
    search.add_argument("queries", metavar="QUERIES", nargs="+", help=VIDEOS_HELP)
    search.add_argument(
        "--top",
        type=int,
        help="The number of matches per query. Default: 10, or every indexed video with --out.",
    )
    search.add_argument(
        "--exact",
        action="store_true",
        help="Score every indexed video. Default: score only a shortlist of candidates.",
    )
    search.add_argument(
        "--out",
        metavar="FILE",
        help="A .json file to write the scores to, in the format of the retrieval benchmarks. "
        "Cannot be combined with --report. Default: print the matches.",
    )

    duplicates = add_subcommand(
        parser,
        "duplicates",
        _run_duplicates,
        summary="Group the duplicate videos in an index.",
        print_result=output.print_duplicates,
    )
    duplicates.add_argument("index", metavar="INDEX", help=_EXISTING_INDEX_HELP)
    for subparser in index, search, duplicates:
        subparser.add_argument(
            "--run",
            help="The model that compares videos: the run directory of the visil recipe or of a "
            "video network. An existing index accepts only the model that created it. Default: "
            "that model, or ImageNet ResNet-50 features for a new index.",
        )
    for subparser in search, duplicates:
        subparser.add_argument(
            "--report",
            metavar="FILE",
            help="An .html file to write, with the matching frames side by side. "
            "Default: no report.",
        )
    for subparser in index, search:
        subparser.add_argument(
            "--weights",
            metavar="FILE",
            help="A local safetensors file with ResNet-50's weights. "
            "Default: download the weights.",
        )


def _run_index(arguments: Namespace) -> object:
    if not (arguments.videos or arguments.prune):
        raise InputError(
            "VIDEOS is missing. List the videos and then the index, as in "
            "`vidjax index videos/ library.idx`."
        )
    options = get_explicit_options(arguments, "run", "fps", "weights", "prune")
    if official_files := get_explicit_options(arguments, "head", "whitening"):
        if len(official_files) == 1 or arguments.run:
            raise InputError("Pass --head and --whitening together, and without --run.")
        options["run"] = vidjax.import_visil(**official_files, weights=arguments.weights)
    return vidjax.index(arguments.videos, arguments.index, **options)


def _run_search(arguments: Namespace) -> object:
    options = get_explicit_options(arguments, "top", "exact", "run", "fps", "weights")
    if arguments.out is None:
        return vidjax.search(arguments.index, arguments.queries, report=arguments.report, **options)
    if arguments.report is not None:
        raise InputError("--out writes only scores. Pass --report in a separate search.")
    arguments.print_result = output.print_fields
    return vidjax.write_results(arguments.index, arguments.queries, arguments.out, **options)


def _run_duplicates(arguments: Namespace) -> object:
    return vidjax.duplicates(arguments.index, arguments.run, arguments.report)
