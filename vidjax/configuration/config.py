"""The `Config` class, a `ConfigDict` that tracks which fields the user has set."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from data_pipelines.common.types import JsonValue

_EXCLUSIVE_KEYS = {"steps": "epochs", "epochs": "steps"}


class Config(ConfigDict):
    """An `ml_collections.ConfigDict` that accepts dotted keys, such as `config["model.width"]`.

    Setting `steps` clears `epochs`, and vice versa. A locked config, such as the result of
    `load_config`, records the fields that are assigned. The demo size and `init` do not override
    those fields.
    """

    def __init__(self, fields: Mapping[str, Any] | None = None, *args: Any, **kwargs: Any) -> None:
        """Creates an unlocked config.

        Args:
            fields: The initial fields. If None, the config is empty.
            *args: Further arguments of `ConfigDict`.
            **kwargs: Further keyword arguments of `ConfigDict`.
        """
        object.__setattr__(self, "_assigned_keys", [])
        super().__init__(fields, *args, **kwargs)

    def __setitem__(self, key: str, value: Any) -> None:
        section, separator, subkey = key.partition(".")
        if separator:
            self[section][subkey] = value
            return
        if isinstance(value, dict):
            value = Config(value)
        super().__setitem__(key, value)
        if _EXCLUSIVE_KEYS.get(key) in self and None not in (self[key], self[_EXCLUSIVE_KEYS[key]]):
            super().__setitem__(_EXCLUSIVE_KEYS[key], None)
        if self.is_locked:
            self._assigned_keys.append(key)
            if key == "epochs" and "fewest_steps" in {*self} - {*self._assigned_keys}:
                # The recipe's minimum step count must not extend the user's epoch count.
                super().__setitem__("fewest_steps", 1)

    def get_assigned_fields(self) -> dict[str, Any]:
        """Returns the fields that were assigned while the config was locked, by dotted key."""
        fields = {key: self[key] for key in self._assigned_keys if key in self}
        for key, child in self.items():
            if isinstance(child, Config):
                for subkey, value in child.get_assigned_fields().items():
                    fields[f"{key}.{subkey}"] = value
        return fields

    def to_flat_dict(self) -> dict[str, Any]:
        """Returns every field by dotted key, as a JSON value. A function becomes its full name."""
        return _flatten_section(self, prefix="")

    @classmethod
    def from_flat_dict(cls, fields: Mapping[str, Any]) -> "Config":
        """Builds an unlocked config from the result of `to_flat_dict`.

        Args:
            fields: Values by dotted key. Lists become tuples, and function names stay strings.
        """
        config = cls()
        for dotted_key, value in fields.items():
            *parents, key = dotted_key.split(".")
            section = config
            for parent in parents:
                if parent not in section:
                    section[parent] = cls()
                section = section[parent]
            section[key] = tuple(value) if isinstance(value, list) else value
        return config


def _flatten_section(section: ConfigDict, prefix: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in section.items():
        if isinstance(value, ConfigDict):
            fields |= _flatten_section(value, f"{prefix}{key}.")
        else:
            fields[prefix + key] = _convert_to_json(value)
    return fields


def _convert_to_json(value: Any) -> JsonValue:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    definition = value if hasattr(value, "__qualname__") else type(value)
    return f"{definition.__module__}.{definition.__qualname__}" if callable(value) else str(value)
