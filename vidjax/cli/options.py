"""The options and help text that several subcommands share."""

from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import Any

from vidjax.cli import output
from vidjax.cli.parser import Parser

DATA_FORMATS_HELP = (
    "A directory of videos or frames, a directory per class, a dataset with official split lists, "
    "a table of videos, or tfds:NAME"
)
CONFIG_OVERRIDES_HELP = (
    "Override any config key, as in --config.steps=500 or --config.model.backbone=r3d_34."
)
MODEL_HELP = (
    "A run directory, an export directory, a Hub name from `vidjax models`, or a torchvision file."
)
RECIPE_HELP = (
    "A recipe's name or Python file, optionally followed by comma-separated variants, as in "
    "transrank:small,transcls."
)
VIDEOS_HELP = "Video files, directories, or tables of videos."
WEIGHTS_HELP = (
    "A local safetensors file with the weights of the frozen image network: ResNet-50 for ViSiL, "
    "or Inception for YouTube-8M features. Default: download the weights when they are needed."
)

DATA_OPTIONS: dict[str, dict[str, Any]] = {
    "fps": {
        "type": float,
        "help": "The frame rate, in frames per second, of inputs that have no timestamps, such as "
        "frame directories. Default: 25, or the run's value in evaluate and adapt.",
    },
    "split": {
        "type": int,
        "help": "The number of the official split to use, such as UCF101's 1, 2 or 3. Default: 1, "
        "or the run's value when a run's own data is read.",
    },
    "subset": {
        "metavar": "FILE",
        "help": "A text file with the ids of the videos to keep, one per line. Default: all "
        "videos, or the run's value when a run's own data is read.",
    },
    "video_feature": {
        "metavar": "NAME",
        "help": "The video feature to read from a TFDS dataset that has several. Default: its "
        "only one, or else the first of video, video/frames and image_main that it has, or the "
        "run's value when a run's own data is read.",
    },
}
"""The arguments of `add_argument` for each option that selects or interprets data."""

MULTI_HOST_OPTIONS: dict[str, dict[str, Any]] = {
    "distributed": {
        "action": "store_true",
        "help": "Run on every host of a TPU pod or Slurm job, which is detected automatically. "
        "Default: one host.",
    },
    "coordinator": {
        "metavar": "HOST:PORT",
        "help": "The address of process 0, to connect hosts manually instead of with "
        "--distributed. Requires --num_processes and --process_id. Default: one host.",
    },
    "num_processes": {
        "metavar": "N",
        "type": int,
        "help": "The total number of processes. Required with --coordinator.",
    },
    "process_id": {
        "metavar": "I",
        "type": int,
        "help": "The index of this process, from 0 to N - 1. Required with --coordinator.",
    },
}
"""The arguments of `add_argument` for each option that connects several hosts."""


def add_subcommand(
    parser: Parser,
    name: str,
    handler: Callable[[Namespace], object],
    *,
    summary: str,
    data_options: Iterable[str] = (),
    print_result: Callable[[Any], None] = output.print_fields,
    supports_multi_host: bool = False,
) -> Parser:
    """Adds a subcommand with the options that all subcommands have.

    Args:
        parser: The top-level parser.
        name: The subcommand's name.
        handler: Runs the subcommand on its parsed arguments and returns the result.
        summary: The one-line description in `--help`.
        data_options: The keys of `DATA_OPTIONS` to add.
        print_result: Prints the result as text, unless `--json` is set.
        supports_multi_host: Whether to add `MULTI_HOST_OPTIONS`.

    Returns:
        The subcommand's parser.
    """
    subparser = parser.add_subparser(name, summary)
    subparser.set_defaults(handler=handler, print_result=print_result)
    subparser.add_argument(
        "--json",
        action="store_true",
        help="Print the result as JSON, one object per line. Default: plain text.",
    )
    subparser.add_argument(
        "--quiet",
        action="store_true",
        help="Hide progress and log only warnings and errors. Default: show progress.",
    )
    for option in data_options:
        subparser.add_argument(f"--{option}", **DATA_OPTIONS[option])
    if supports_multi_host:
        for option, kwargs in MULTI_HOST_OPTIONS.items():
            subparser.add_argument(f"--{option}", **kwargs)
    return subparser


def add_holdout_option(parser: Parser) -> None:
    """Adds `--holdout_fraction`.

    Args:
        parser: The parser of a subcommand that selects an automatic holdout.
    """
    parser.add_argument(
        "--holdout_fraction",
        type=float,
        metavar="FRACTION",
        help="The fraction of each class to hold out, if the data has no validation or test "
        "split. Default: the value that a prepared or extracted directory has, or else 0.1.",
    )


def get_explicit_options(arguments: Namespace, *names: str) -> dict[str, Any]:
    """Returns the options that the user set, so that defaults are defined only in the Python API.

    Args:
        arguments: The parsed arguments.
        *names: The options to look up.
    """
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def get_config_overrides(arguments: Namespace) -> dict[str, str]:
    """Returns the text of each `--config.KEY=VALUE` by key. A flag without a value is "true".

    Args:
        arguments: The parsed arguments.
    """
    return {key: "true" if text is None else text for key, text in arguments.overrides}
