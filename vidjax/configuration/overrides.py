"""Converts between config values and their command-line text."""

import json
import re
from types import NoneType

from ml_collections import ConfigDict, FieldReference

from data_pipelines.common.errors import InputError, format_suggestion
from data_pipelines.common.parameter_names import format_config_key
from data_pipelines.common.types import JsonValue
from vidjax.configuration.config import Config

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_TYPE_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number"}
_NON_OVERRIDABLE_KEYS = ("method", "demo", "recipe", "pinned")
_KEY_ABBREVIATIONS = {"lr": "learning_rate"}


def apply_override(config: Config, key: str, text: str | None) -> None:
    """Parses `text` as the type of an existing config field, and assigns it.

    Args:
        config: The config to update in place.
        key: The field's dotted key.
        text: The value as typed on the command line. "none" clears an optional field. None stands
            for a flag without a value, which sets a boolean field to True.

    Raises:
        InputError: If `key` is unknown, or `text` is not valid for the field's type.
    """
    valid_keys = [name for name in config.to_flat_dict() if name not in _NON_OVERRIDABLE_KEYS]
    if key not in valid_keys:
        raise InputError(f"Unknown option {format_config_key(key)}.{_suggest_key(key, valid_keys)}")
    section_key, _, field_name = key.rpartition(".")
    section: ConfigDict = config[section_key] if section_key else config
    field_type = section.get_type(field_name)
    if text is None and field_type is not bool:
        raise InputError(
            f"{format_config_key(key)} needs a value, as in {format_config_key(key, 'VALUE')}."
        )
    text = "true" if text is None else text.strip()
    current_value = section[field_name]
    is_optional = isinstance(section._fields[field_name], FieldReference) or current_value is None
    if is_optional and text.lower() == "none":
        section[field_name] = None
    elif field_type in (tuple, list):
        item_type = type(current_value[0]) if current_value else str
        items = re.findall(r"""[^\s,()\[\]'"]+""", text)
        section[field_name] = field_type(_parse_scalar(key, item, item_type) for item in items)
    elif field_type is NoneType:  # Unlike a placeholder, a plain None has no declared type.
        section[field_name] = _parse_untyped(text)
    else:
        section[field_name] = _parse_scalar(key, text, field_type)


def format_config_value(value: object) -> str:
    """Formats a value as the text that `apply_override` parses.

    Args:
        value: A scalar, None, or a list or tuple of scalars.
    """
    if isinstance(value, list | tuple):
        return ",".join(map(format_config_value, value))
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def _parse_untyped(text: str) -> JsonValue:
    try:
        return json.loads(text.lower())
    except ValueError:
        return text


def _parse_scalar(key: str, text: str, value_type: type) -> bool | int | float | str:
    try:
        if value_type is bool:
            return _BOOLEANS[text.lower()]
        if value_type is int and not float(text).is_integer():
            raise ValueError(text)
        return value_type(float(text)) if value_type in (int, float) else text
    except (KeyError, ValueError):
        raise InputError(
            f"{format_config_key(key)} takes {_TYPE_DESCRIPTIONS[value_type]}, not '{text}'."
        ) from None


def _suggest_key(key: str, valid_keys: list[str]) -> str:
    """Returns a sentence with the closest valid keys. All sections are searched for the field."""
    section_keys = [format_config_key(name) for name in valid_keys if name.startswith(f"{key}.")]
    if section_keys:
        return f" That section has: {', '.join(section_keys)}."
    field_name = key.rpartition(".")[2].replace("-", "_")
    field_name = _KEY_ABBREVIATIONS.get(field_name, field_name)
    matches = [format_config_key(name) for name in valid_keys if name.split(".")[-1] == field_name]
    if matches:
        return f" Did you mean '{min(matches, key=len)}'?"
    return format_suggestion(key, valid_keys).replace(" '", f" '{format_config_key('')}")
