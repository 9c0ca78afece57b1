"""The `compare`, `sweep` and `report` subcommands."""

import os
from argparse import Namespace

import vidjax
from data_pipelines.common.errors import InputError
from vidjax.cli import output
from vidjax.cli.options import (
    CONFIG_OVERRIDES_HELP,
    DATA_OPTIONS,
    add_subcommand,
    get_config_overrides,
    get_explicit_options,
)
from vidjax.cli.parser import Parser

_SWEEP_EPILOG = f"""\
{CONFIG_OVERRIDES_HELP}

examples:
  vidjax sweep methods:small --data clips/
  vidjax sweep methods --data ucf101/ --data pretrain=kinetics/"""


def add_subcommands(parser: Parser) -> None:
    """Adds `compare`, `sweep` and `report`.

    Args:
        parser: The top-level parser.
    """
    compare = add_subcommand(
        parser,
        "compare",
        _run_compare,
        summary="Compare the metrics of finished runs in a table and a plot.",
        print_result=output.print_comparison,
    )
    compare.add_argument(
        "runs", metavar="RUNS", nargs="+", help="Run directories, or directories that contain them."
    )
    compare.add_argument(
        "--out",
        metavar="DIRECTORY",
        help="The output directory for the tables and the plot. Default: runs/comparison-HASH.",
    )

    sweep = add_subcommand(
        parser,
        "sweep",
        _run_sweep,
        summary="Run the unfinished runs of a sweep, and compare all of them.",
        data_options=DATA_OPTIONS,
        print_result=output.print_comparison,
    )
    sweep.epilog = _SWEEP_EPILOG
    sweep.accepts_config_overrides = True
    sweep.add_argument(
        "study",
        metavar="FILE",
        help="A built-in sweep's name or a TOML file, optionally followed by variants for every "
        "recipe, as in methods:small.",
    )
    sweep.add_argument(
        "--data",
        action="append",
        default=[],
        help="The data of every stage that names none. Repeat it as STAGE=DATA to set one stage's "
        "data. Default: the paths in the sweep file, or else generated demo data.",
    )
    sweep.add_argument(
        "--workdir",
        metavar="DIRECTORY",
        help="The directory for the sweep's runs and their comparison. Default: runs/SWEEP-HASH.",
    )
    for subparser in compare, sweep:
        subparser.add_argument(
            "--report",
            metavar="FILE",
            help="An .html file to write, with the metrics and learning curves. "
            "Default: no report.",
        )

    report = add_subcommand(
        parser, "report", _run_report, summary="Regenerate the report.html of a finished run."
    )
    report.add_argument("run", metavar="RUN", help="A run directory.")
    report.add_argument(
        "--data",
        help="The current path of the run's data, if it has moved. Default: the recorded path.",
    )


def _run_report(arguments: Namespace) -> object:
    return {"report": os.fspath(vidjax.write_report(arguments.run, arguments.data))}


def _run_compare(arguments: Namespace) -> object:
    return vidjax.compare(arguments.runs, arguments.out, arguments.report)


def _run_sweep(arguments: Namespace) -> object:
    paths_by_stage: dict[str | None, str] = {}  # The key None applies to all stages.
    for text in arguments.data:
        prefix, separator, suffix = text.partition("=")
        is_for_all_stages = not separator or os.path.exists(os.path.expanduser(text))
        stage, path = (None, text) if is_for_all_stages else (prefix, suffix)
        if not path or paths_by_stage.setdefault(stage, path) != path:
            raise InputError(
                f"--data {text} has no path, or conflicts with an earlier --data. Pass --data once "
                "for all stages, and as STAGE=DATA for each stage that uses other data."
            )
    data_options = get_explicit_options(arguments, *DATA_OPTIONS)
    overrides = {f"data.{name}": value for name, value in data_options.items()}
    overrides |= get_config_overrides(arguments)
    return vidjax.sweep(
        arguments.study,
        data=paths_by_stage.get(None),
        workdir=arguments.workdir,
        stage_data={stage: path for stage, path in paths_by_stage.items() if stage is not None},
        settings=overrides,
        report=arguments.report,
    )
