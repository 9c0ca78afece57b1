"""Tests that messages name a parameter under Python, and a flag on the command line."""

import ast
import concurrent.futures
import multiprocessing
import re

import pytest

import vidjax
from data_pipelines.common.errors import InputError
from data_pipelines.common.parameter_names import (
    format_config_key,
    format_parameter,
    use_command_line_names,
)
from tests.helpers.paths import PROJECT_DIRECTORY
from vidjax.cli import main
from vidjax.cli.commands import make_parser
from vidjax.configuration import apply_override, base_config


def parse_library_modules():
    """Yields the path and syntax tree of each module outside the command line."""
    for package in ("vidjax", "data_pipelines", "configs"):
        for path in (PROJECT_DIRECTORY / package).rglob("*.py"):
            relative_path = path.relative_to(PROJECT_DIRECTORY)
            if not relative_path.is_relative_to("vidjax/cli") and path.stem != "parameter_names":
                yield relative_path, ast.parse(path.read_text())


@pytest.mark.parametrize(
    ("format_name", "arguments", "python_text", "command_line_text"),
    [
        (format_parameter, ("top",), "`top`", "--top"),
        (format_parameter, ("split", 0), "split=0", "--split 0"),
        (format_parameter, ("init", "RUN"), "init='RUN'", "--init RUN"),
        (format_parameter, ("prune", True), "prune=True", "--prune"),
        (format_parameter, ("segments", False), "segments=False", "--no-segments"),
        (format_config_key, ("steps",), "config.steps", "--config.steps"),
        (format_config_key, ("a.b", False), "config.a.b=False", "--config.a.b=false"),
        (format_config_key, ("a.b", "all"), "config.a.b='all'", "--config.a.b=all"),
        (format_config_key, ("a.b", ""), "config.a.b=''", "--config.a.b=''"),
    ],
)
def test_format_depends_on_interface(format_name, arguments, python_text, command_line_text):
    with use_command_line_names():
        assert format_name(*arguments) == command_line_text
    assert format_name(*arguments) == python_text


def test_format_config_key_uses_dedicated_flag_only_on_command_line():
    assert format_config_key("stream.order", "name", flag="order") == "config.stream.order='name'"
    with use_command_line_names():
        assert format_config_key("stream.order", "name", flag="order") == "--order name"


def test_error_names_flag_only_on_command_line_and_keeps_user_text(capsys):
    assert main(["config", "transrank", "--config.steps=--top"]) == 2
    assert "--config.steps takes a whole number, not '--top'" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"^config\.steps takes a whole number, not '--top'"):
        vidjax.config("transrank", {"steps": "--top"})


def test_error_from_worker_process_names_flag_on_command_line():
    context = multiprocessing.get_context("spawn")
    with use_command_line_names(), concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        error = pool.submit(apply_override, base_config(), "steps", "many").exception()
    assert isinstance(error, InputError)
    assert str(error).startswith("--config.steps takes")


def test_library_strings_contain_no_literal_flag():
    flags = {
        flag
        for subcommand in make_parser().subcommands.values()
        for flag in subcommand.option_strings
    }
    violations = []
    for path, tree in parse_library_modules():
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        violations += [
            f"{path}:{node.lineno}"
            for node in ast.walk(tree)
            if isinstance(node, ast.Constant)
            and isinstance(node.value, str)
            and node not in docstrings
            and flags.intersection(re.findall(r"--\w+", node.value))
        ]
    assert violations == []


def test_no_parameter_name_is_formatted_at_import_time():
    format_names = {format_parameter.__name__, format_config_key.__name__}
    violations = []
    for path, tree in parse_library_modules():
        pending_nodes = [tree]
        while pending_nodes:
            node = pending_nodes.pop()
            if isinstance(node, ast.Name) and node.id in format_names:
                violations.append(f"{path}:{node.lineno}")
            is_function = isinstance(node, ast.FunctionDef | ast.Lambda)
            pending_nodes += [node.args] if is_function else ast.iter_child_nodes(node)
    assert violations == []
