"""Renders reports as self-contained HTML pages, with embedded images and no scripts."""

import html

import jinja2
from etils import epath
from markupsafe import Markup

from data_pipelines.common.errors import make_not_found_error
from data_pipelines.common.logging import log
from data_pipelines.common.types import PathLike
from data_pipelines.storage import atomic, filesystem, outputs
from data_pipelines.storage.paths import to_absolute_path
from vidjax.reporting import images
from vidjax.runs.run_directory import is_report

_MAX_NAME_LENGTH = 160
_MAX_TABLE_ROW_COUNT = 500


class Report:
    """A report file. A notebook displays it when it is the last value of a cell.

    Attributes:
        path: The absolute path of the HTML file.
    """

    def __init__(self, path: PathLike) -> None:
        """Initializes the report.

        Args:
            path: The HTML file, which is read only when the report is displayed.
        """
        self.path = to_absolute_path(path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Report({str(self.path)!r})"

    def _repr_html_(self) -> str:
        if not self.path.exists():
            return f"<p>{html.escape(str(make_not_found_error('report', self.path)))}</p>"
        page = html.escape(filesystem.read_text(self.path))
        style = "width:100%;height:640px;border:0;resize:vertical"
        return f'<iframe title="vidjax report" sandbox style="{style}" srcdoc="{page}"></iframe>'


def check_report_path(path: PathLike) -> epath.Path:
    """Checks that a report may be written to `path`. Call it before any expensive work.

    Args:
        path: The output file.

    Returns:
        The absolute path.

    Raises:
        InputError: If the suffix is not .html or .htm, or the file exists and is not a report.
    """
    return outputs.check_output_file(
        path,
        description="a vidjax report",
        suffixes=[".html", ".htm"],
        is_replaceable=is_report,
        parameter_name="report",
    )


def render_template(template_name: str, **variables: object) -> Markup:
    """Renders a template to HTML.

    Args:
        template_name: A file in templates/, without the .html suffix.
        **variables: The template's variables. Strings are HTML-escaped.
    """
    return Markup(_ENVIRONMENT.get_template(f"{template_name}.html").render(variables))


def write_page(path: epath.Path, template_name: str, **variables: object) -> None:
    """Renders a template and writes it atomically.

    Args:
        path: The output file, which must pass `check_report_path`.
        template_name: A file in templates/, without the .html suffix.
        **variables: The template's variables.
    """
    content = render_template(template_name, **variables).encode(errors="backslashreplace")
    path = check_report_path(path)
    filesystem.make_directory(path.parent)
    atomic.write_bytes(path, content, is_shared=True)
    log.info("Wrote %s", path)


def _truncate_middle(value: object) -> str:
    """Keeps both ends of a long name: a path's directory, and the file's distinguishing suffix."""
    text = str(value)
    half_length = _MAX_NAME_LENGTH // 2
    return text if len(text) <= _MAX_NAME_LENGTH else f"{text[:half_length]}…{text[-half_length:]}"


def _format_value(value: object) -> str:
    if isinstance(value, float):
        return format(value, ",.0f" if abs(value) >= 100 else ".3f")
    if type(value) is int:
        return f"{value:,}"
    return "" if value is None else _truncate_middle(value)


def _format_timestamp(total_seconds: float) -> str:
    minutes, seconds = divmod(round(total_seconds, 1), 60)
    return f"{minutes:.0f}:{seconds:04.1f}".removesuffix(".0")


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("vidjax.reporting"),
    autoescape=True,
    extensions=["jinja2.ext.do"],
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.globals.update(zip=zip, MAX_ROW_COUNT=_MAX_TABLE_ROW_COUNT, get_color=images.get_color)
_ENVIRONMENT.filters.update(
    truncate_middle=_truncate_middle,
    format_value=_format_value,
    format_timestamp=_format_timestamp,
    encode_frame=images.encode_frame,
    encode_animation=images.encode_animation,
    encode_heatmap=images.encode_heatmap,
)
