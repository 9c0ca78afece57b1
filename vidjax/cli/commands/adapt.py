"""The `adapt` subcommand."""

from argparse import Namespace

import vidjax
from vidjax.cli.options import (
    DATA_OPTIONS,
    add_subcommand,
    get_config_overrides,
    get_explicit_options,
)
from vidjax.cli.parser import Parser

_ADAPT_EPILOG = """\
Override any adaptation config key, as in --config.batch_size=8 or --config.episodic.

examples:
  vidjax adapt runs/tanet --data new_camera/
  vidjax adapt runs/tanet --data ucf101/ --corruption all --method all"""
# The help text of each option that sets the config key `stream.OPTION`.
_STREAM_OPTIONS = {
    "corruption": "The corruption to apply to the videos, such as gauss, or random. With a "
    "comma-separated list or all, each corruption is a separate stream. Default: none.",
    "severity": "The severity of the corruption, from 1 to 5. Default: 5.",
    "order": "The order of the videos in the stream: shuffled, class or name. Default: shuffled.",
    "switch": "The number of videos after which the corruption toggles between on and off. "
    "Default: 0, which keeps it on.",
    "videos": "The length of the stream, in videos. The data repeats if it is shorter. "
    "Default: each video once.",
}


def add_subcommands(parser: Parser) -> None:
    """Adds `adapt`.

    Args:
        parser: The top-level parser.
    """
    adapt = add_subcommand(
        parser,
        "adapt",
        _run_adapt,
        summary="Adapt a classifier to a stream of videos at test time, without labels.",
        data_options=DATA_OPTIONS,
    )
    adapt.epilog = _ADAPT_EPILOG
    adapt.accepts_config_overrides = True
    adapt.add_argument("run", metavar="RUN", help="The run directory of a video classifier.")
    adapt.add_argument(
        "--data",
        help="The videos to adapt to, raw or prepared. If they have a test or validation split, "
        "only that split is used. Default: the run's own data.",
    )
    adapt.add_argument(
        "--method",
        help="The adaptation method: vitta, official, official_swin, norm, tent, dua, shot or t3a. "
        "A comma-separated list, or all, compares several. Default: vitta.",
    )
    for option, help_text in _STREAM_OPTIONS.items():
        adapt.add_argument(f"--{option}", help=help_text)
    adapt.add_argument(
        "--out",
        metavar="DIRECTORY",
        help="The output directory for the per-video predictions and a plot. "
        "Default: runs/RUN-adapted-HASH.",
    )
    adapt.add_argument(
        "--report",
        metavar="FILE",
        help="An .html file to write, with the metrics and sample videos. Default: no report.",
    )
    adapt.add_argument(
        "--save",
        metavar="FILE",
        help="An .npz file to write the adapter's final state to. Requires one method and one "
        "stream. Default: the state is not saved.",
    )
    adapt.add_argument(
        "--restore",
        metavar="FILE",
        help="A file from --save to resume adaptation from. Default: start from the run's model.",
    )


def _run_adapt(arguments: Namespace) -> object:
    stream_options = get_explicit_options(arguments, *_STREAM_OPTIONS)
    overrides = {f"stream.{name}": value for name, value in stream_options.items()}
    overrides |= get_config_overrides(arguments)
    options = get_explicit_options(
        arguments, "data", "method", "out", "report", "save", "restore", *DATA_OPTIONS
    )
    return vidjax.adapt(arguments.run, settings=overrides, **options)
