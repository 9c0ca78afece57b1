"""Implements `vidjax.write_report`, and writes the report at the end of training."""

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import log
from data_pipelines.common.types import PathLike
from data_pipelines.datasets.dataset import Dataset
from vidjax.api.datasets import open_config_dataset
from vidjax.configuration import Config
from vidjax.methods import Method, find_built_in_method
from vidjax.reporting.html import Report, check_report_path
from vidjax.reporting.run_report import RunReport
from vidjax.runs.compatibility import list_data_differences, make_data_record
from vidjax.runs.holdout import select_evaluation_holdout
from vidjax.runs.run_directory import REPORT_FILE_NAME, RunDirectory


def write_run_report(
    run_directory: RunDirectory, config: Config, method: Method, data: Dataset
) -> None:
    """Writes report.html from a run's latest checkpoint. A failure is only logged as a warning.

    Args:
        run_directory: The directory of a finished run.
        config: The run's config.
        method: The run's training method.
        data: The run's dataset.
    """
    try:
        _render_report(RunReport(run_directory, config, method, data))
    except Exception as error:
        log.warning("The run is finished, but its report was not written. %s", error)


def write_report(run: PathLike, data: PathLike | Dataset | None = None) -> Report:
    """Regenerates the report.html of a finished run.

    Args:
        run: The run directory.
        data: The run's data, if it has moved or was passed as a `Dataset`. If None, uses the
            recorded path.

    Returns:
        The report, which a notebook displays inline.

    Raises:
        InputError: If the run is not finished, or `data` differs from the data that it trained on.
    """
    run_directory = RunDirectory.open(run)
    record = run_directory.read_record()
    if (run_directory.read_results() or {}).get("steps") != record.step_count:
        raise InputError(f"{run_directory.path} is not finished. Rerun its command first.")
    config = Config.from_flat_dict(record.config)
    if not isinstance(data, Dataset):
        data_path, _, _ = record.data.resolve_data_arguments(data, None, None)
        config.data.infer_annotations = record.infers_annotations(None)
        data = open_config_dataset(config, data_path)
    data = select_evaluation_holdout(data, record, is_original_path=True)
    if differences := list_data_differences(record.data, make_data_record(data)):
        raise InputError(
            f"A report needs the run's own data, and this data differs ({'; '.join(differences)}). "
            "Use `vidjax evaluate` for other data."
        )
    make_method = find_built_in_method(config.method)
    method = make_method(config, data.info) if make_method else None
    _render_report(RunReport(run_directory, config, method, data))
    return Report(run_directory.path / REPORT_FILE_NAME)


def _render_report(report: RunReport) -> None:
    check_report_path(report.run_directory.path / REPORT_FILE_NAME)
    log.info("Rendering the report.")
    report.write()
