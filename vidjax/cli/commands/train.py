"""The `train` and `evaluate` subcommands."""

from argparse import Namespace

import vidjax
from data_pipelines.common.errors import InputError
from vidjax.cli.options import (
    CONFIG_OVERRIDES_HELP,
    DATA_FORMATS_HELP,
    DATA_OPTIONS,
    RECIPE_HELP,
    add_holdout_option,
    add_subcommand,
    get_explicit_options,
)
from vidjax.cli.parser import Parser

_TRAIN_EPILOG = f"""\
{CONFIG_OVERRIDES_HELP}

examples:
  vidjax train --config transrank                       a demo on generated videos
  vidjax train --config transrank:small --data clips/   a size that a CPU can train
  vidjax train --config transrank --data ucf101/        the paper's size
  vidjax train --config finetune --data ucf101/ --init runs/transrank"""
# The config key and help text of each option that only the YouTube-8M recipes accept.
_SHARD_OPTIONS = {
    "train_shards": (
        "shards.train",
        "For YouTube-8M recipes, comma-separated globs of the training shards. "
        "Default: the shards in --data that are not validation or test shards.",
    ),
    "eval_shards": (
        "shards.eval",
        "For YouTube-8M recipes, comma-separated globs of the held-out shards. "
        "Default: the labeled validation shards in --data, or else its labeled test shards, or "
        "else the automatic holdout.",
    ),
    "vocabulary": (
        "shards.vocabulary",
        "For YouTube-8M recipes, the file of class names. "
        "Default: the names that `vidjax extract` stored, or else vocabulary.csv or "
        "label_names.csv next to the shards, or else the class indices.",
    ),
}


def add_subcommands(parser: Parser) -> None:
    """Adds `train` and `evaluate`.

    Args:
        parser: The top-level parser.
    """
    train = add_subcommand(
        parser,
        "train",
        _run_train,
        summary="Train a recipe, or resume its run, and evaluate the model.",
        data_options=DATA_OPTIONS,
        supports_multi_host=True,
    )
    add_holdout_option(train)
    train.epilog = _TRAIN_EPILOG
    train.accepts_config_overrides = True
    train.add_argument("--config", required=True, metavar="RECIPE", help=RECIPE_HELP)
    train.add_argument(
        "--data",
        help=f"{DATA_FORMATS_HELP}; or prepared, TFDS, DMVR or YouTube-8M records. "
        "Default: generated demo data, with the recipe at its demo size.",
    )
    train.add_argument(
        "--workdir",
        metavar="DIRECTORY",
        help="The run directory. An unfinished run in it is resumed. Default: runs/RECIPE, with a "
        "suffix if a different run is already there.",
    )
    train.add_argument(
        "--init",
        metavar="RUN",
        help="A run, export or torchvision weights file to initialize the backbone from. It also "
        "sets the model and input config keys that you have not set. Default: the recipe's "
        "initialization.",
    )
    for option, (_, help_text) in _SHARD_OPTIONS.items():
        train.add_argument(f"--{option}", help=help_text)

    evaluate = add_subcommand(
        parser,
        "evaluate",
        _run_evaluate,
        summary="Evaluate a run on held-out videos.",
        data_options=DATA_OPTIONS,
        supports_multi_host=True,
    )
    evaluate.add_argument(
        "run",
        metavar="RUN",
        nargs="+",
        help="A run directory. List several classifiers to average their probabilities.",
    )
    evaluate.add_argument(
        "--data",
        help="The data to evaluate on, in any format that train accepts. "
        "Default: the run's own data.",
    )
    evaluate.add_argument(
        "--clips", type=int, help="The number of clips per video. Default: the run's eval.clips."
    )
    evaluate.add_argument(
        "--views",
        help="The view protocol: whole_frame or center_crop. Default: the run's own.",
    )
    evaluate.add_argument(
        "--crops",
        type=int,
        help="Evaluate this many center crops per clip, instead of the run's views.",
    )


def _run_train(arguments: Namespace) -> object:
    from vidjax.configuration import apply_override, load_config

    config = load_config(arguments.config)
    config.data.update(get_explicit_options(arguments, "holdout_fraction", *DATA_OPTIONS))
    for option, text in get_explicit_options(arguments, *_SHARD_OPTIONS).items():
        key, _ = _SHARD_OPTIONS[option]
        if key.partition(".")[0] not in config:
            raise InputError(f"--{option} applies only to the yt8m recipes.")
        config[key] = text
    for key, text in arguments.overrides:
        apply_override(config, key, text)
    run = vidjax.train(config, arguments.data, workdir=arguments.workdir, init=arguments.init)
    return run.results if arguments.json else {**run.results, "run": run.path}


def _run_evaluate(arguments: Namespace) -> object:
    options = get_explicit_options(arguments, "data", "clips", "views", "crops", *DATA_OPTIONS)
    return vidjax.evaluate(arguments.run, **options)
