"""Prints a subcommand's result as text or as JSON."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Record = Mapping[str, Any]


def print_json(result: Record | Sequence[Record]) -> None:
    """Prints one JSON object per line.

    Args:
        result: One record, or a sequence of records.
    """
    for record in [result] if isinstance(result, Mapping) else result:
        print(json.dumps(record))


def print_fields(result: Record) -> None:
    """Prints each field's name and value on one line.

    Args:
        result: The fields. A list of records is printed as a separate table, after the others.
    """
    _print_table([[name, value] for name, value in result.items() if not isinstance(value, list)])
    for records in (value for value in result.values() if isinstance(value, list)):
        print()
        _print_table([list(records[0]), *(list(record.values()) for record in records)])


def print_config(flat_config: Record) -> None:
    """Prints each config key with its value, in the format of `--config.KEY=VALUE`.

    Args:
        flat_config: The result of `vidjax.config`.
    """
    from vidjax.configuration import format_config_value  # Deferred to keep `--help` fast.

    _print_table([[key, format_config_value(value)] for key, value in flat_config.items()])


def print_recipes(recipes: Sequence[Record]) -> None:
    """Prints each recipe's name, variants and summary.

    Args:
        recipes: The result of `vidjax.recipes`.
    """
    for recipe in recipes:
        print(f"{recipe['recipe']}  ({', '.join(recipe['variants'])})\n    {recipe['summary']}")


def print_predictions(predictions: Sequence[Record]) -> None:
    """Prints the top labels and their scores, with one line per video or window.

    Args:
        predictions: The result of `vidjax.predict`.
    """

    def format_cells(prediction: Record) -> list[str]:
        cells = [prediction["video"]]
        if "start" in prediction:
            cells.append(_format_span((prediction["start"], prediction["end"])))
        labels = (f"{label['label']} {label['score']:.2f}" for label in prediction["labels"])
        return [*cells, ", ".join(labels)]

    _print_table([format_cells(prediction) for prediction in predictions])


def print_matches(results: Sequence[Record]) -> None:
    """Prints each query, followed by the score, id and time ranges of its matches.

    Args:
        results: The result of `vidjax.search`.
    """
    for result in results:
        print(result["query"])
        rows = [
            [
                "",
                match["score"],
                match["video"],
                f"{_format_span(match['video_span'])} shows {_format_span(match['query_span'])}",
            ]
            for match in result["matches"]
        ]
        _print_table(rows or [["", "no matches"]])


def print_duplicates(groups: Sequence[Record]) -> None:
    """Prints each group of duplicates, followed by its files to review and its excerpts.

    Args:
        groups: The result of `vidjax.duplicates`.
    """
    for group in groups:
        # Prefer the path, since an id does not identify the file's directory.
        names = [
            path or video_id for path, video_id in zip(group["paths"], group["videos"], strict=True)
        ]
        roles = ["first", *["copy"] * len(names[1:])]
        members = zip(roles, ["", *group["scores"][1:]], names, group["facts"], strict=True)
        rows = [
            [role, score, name, _format_metadata(metadata)]
            for role, score, name, metadata in members
        ]
        for row, video_id in zip(rows[1:], group["videos"][1:], strict=True):
            if video_id in group["uncertain"]:
                row[-1] = f"{row[-1]}; cannot tell whether it or the first is better".lstrip("; ")
        for entry in group["review"]:
            rows.append(["review", entry["score"], entry["path"], entry["reason"]])
        for excerpt in group["excerpts"]:
            name = excerpt["path"] or excerpt["video"]
            rows.append(["excerpt", excerpt["score"], name, _format_span(excerpt["span"])])
        _print_table(rows)
        print()
    advice = "Each copy is verified against the first file. Keep the files to review, and excerpts."
    print(advice if groups else "No duplicates.")


def print_comparison(records: Sequence[Record]) -> None:
    """Prints the primary metrics of each run. The files from `compare` have all metrics.

    Args:
        records: The result of `vidjax.compare` or `vidjax.sweep`.
    """
    from vidjax.evaluation.summary import select_comparable_metrics

    all_metrics = select_comparable_metrics(records)
    metric_names = (name for metrics in all_metrics for name in metrics if "." not in name)
    columns = list(dict.fromkeys(metric_names))
    rows = [
        [record["run"], *(metrics.get(name, "") for name in columns)]
        for record, metrics in zip(records, all_metrics, strict=True)
    ]
    _print_table([["run", *columns], *rows])


def _format_metadata(metadata: Record | None) -> str:
    template = "{width}x{height}, {fps:g} fps, {codec}, {bytes:,} bytes, {modified}"
    return template.format_map(metadata) if metadata else ""


def _format_span(span: Sequence[float]) -> str:
    return f"{span[0]:g}-{span[1]:g} s"


def _print_table(rows: Sequence[Sequence[object]]) -> None:
    text_rows = [
        [f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows
    ]
    column_widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
    for row in text_rows:
        print("  ".join(map(str.ljust, row, column_widths)).rstrip())
