"""An argument parser that accepts `--config.KEY=VALUE` and suggests corrections for typos."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn, override

from data_pipelines.common.errors import InputError, check_choice, format_suggestion

_OVERRIDE_PREFIX = "--config."


class Parser(argparse.ArgumentParser):
    """An `ArgumentParser` that raises `InputError` instead of exiting.

    Attributes:
        subcommands: The parser of each subcommand, by name.
        option_strings: Every flag that has been added, such as "--json".
        accepts_config_overrides: Whether `--config.KEY=VALUE` is accepted.
    """

    def __init__(self, **kwargs: Any) -> None:
        """Creates a parser that rejects abbreviated flags.

        Args:
            **kwargs: Arguments of `argparse.ArgumentParser`.
        """
        self.subcommands: dict[str, Parser] = {}
        self.option_strings: list[str] = []
        self.accepts_config_overrides = False
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **kwargs)

    @override
    def add_argument(self, *args: Any, **kwargs: Any) -> argparse.Action:
        action = super().add_argument(*args, **kwargs)
        self.option_strings += action.option_strings
        return action

    def add_subparser(self, name: str, summary: str) -> "Parser":
        """Adds a subcommand and returns its parser.

        Args:
            name: The subcommand's name.
            summary: The subcommand's one-line description in `--help`.
        """
        if not self.subcommands:
            # The default `prog` may hold color codes, which `error` would copy into a log file.
            self._subparsers_action = self.add_subparsers(prog=self.prog, metavar="SUBCOMMAND")
        subparser = self._subparsers_action.add_parser(name, help=summary, description=summary)
        self.subcommands[name] = subparser
        return subparser

    @override
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse_arguments(parser: Parser, argv: Sequence[str]) -> argparse.Namespace:
    """Parses a subcommand and its arguments.

    Args:
        parser: The top-level parser.
        argv: The command line, without the program name.

    Returns:
        The subcommand's arguments. `overrides` lists the (key, text) pair of each config override,
        in order. The text is None for a flag without a value.

    Raises:
        InputError: If a subcommand or option is unknown, or a value is missing, empty or invalid.
    """
    if not argv or argv[0] in parser.option_strings:
        parser.parse_args(argv[:1] or ["--help"])
    if argv[0].startswith("-"):
        raise InputError(f"The subcommand must come first, as in `vidjax train {argv[0]} ...`.")
    check_choice("subcommand", argv[0], parser.subcommands)
    subparser = parser.subcommands[argv[0]]

    pending_tokens = list(argv[1:])
    argparse_tokens = []
    overrides: list[tuple[str, str | None]] = []
    while pending_tokens:
        token = pending_tokens.pop(0)
        flag, separator, inline_value = token.partition("=")
        if token == "--":
            argparse_tokens += [token, *pending_tokens]
            break
        if token.startswith(_OVERRIDE_PREFIX) and subparser.accepts_config_overrides:
            key = flag.removeprefix(_OVERRIDE_PREFIX)
            if separator:
                overrides.append((key, inline_value))
            elif pending_tokens and not pending_tokens[0].startswith("--"):
                overrides.append((key, pending_tokens.pop(0)))
            else:
                overrides.append((key, None))
        elif token.startswith("--") and flag not in subparser.option_strings:
            raise InputError(f"Unknown option {flag}.{_suggest_option(flag, subparser)}")
        else:
            argparse_tokens.append(token)
    parse = subparser.parse_args if "--" in argparse_tokens else subparser.parse_intermixed_args
    arguments = parse(argparse_tokens, argparse.Namespace(overrides=overrides))
    for name, value in vars(arguments).items():
        # An unset shell variable would otherwise be read as the current directory.
        if value == "" or (isinstance(value, list) and "" in value):
            display_name = f"--{name}" if f"--{name}" in subparser.option_strings else name.upper()
            raise InputError(f"{display_name} is empty. Pass a non-empty value.")
    return arguments


def _suggest_option(flag: str, subparser: Parser) -> str:
    """Returns a sentence that names the closest valid option or config key."""
    name = flag.removeprefix("--")
    candidates = [option[2:] for option in subparser.option_strings if option.startswith("--")]
    if subparser.accepts_config_overrides:
        from vidjax.configuration import base_config

        keys = list(base_config().to_flat_dict())
        matching_keys = [key for key in keys if key.split(".")[-1] == name.replace("-", "_")]
        if name not in candidates and matching_keys:
            return f" Did you mean '{_OVERRIDE_PREFIX}{min(matching_keys, key=len)}'?"
        candidates += [f"config.{key}" for key in keys]
    suggestion = format_suggestion(name, candidates).replace(" '", " '--")
    return suggestion or f" See `{subparser.prog} --help`."
