"""The HTML report of a run. A section that fails is omitted with a warning."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from markupsafe import Markup

from data_pipelines.common.logging import log
from data_pipelines.datasets.dataset import Dataset
from vidjax.configuration import Config
from vidjax.evaluation.summary import select_headline_metrics
from vidjax.inference import Model
from vidjax.inference.load import load_model_at_step
from vidjax.inference.registry import get_spec_family
from vidjax.interfaces.method import Method
from vidjax.reporting.html import render_template, write_page
from vidjax.reporting.metric_descriptions import describe_metric
from vidjax.reporting.sections import classification, curves, embeddings
from vidjax.reporting.sections.sample_predictions import SamplePredictions
from vidjax.runs.checkpoints import require_latest_step
from vidjax.runs.run_directory import REPORT_FILE_NAME, RunDirectory

TemplateValues = Mapping[str, Any]

_MAX_HEADLINE_METRIC_COUNT = 4


@dataclasses.dataclass
class RunReport:
    """Collects the sections of a run's report, and writes the page.

    Attributes:
        run_directory: The finished run.
        config: The run's config.
        method: The run's method. None if it is user code, which a run directory never stores.
        dataset: The dataset on which the run was trained.
    """

    run_directory: RunDirectory
    config: Config
    method: Method | None
    dataset: Dataset
    _sections: list[Markup] = dataclasses.field(default_factory=list, init=False)
    _failures: dict[str, str] = dataclasses.field(default_factory=dict, init=False)

    def write(self) -> None:
        """Writes report.html, with the common sections and those of the model's family."""
        run_path = self.run_directory.path
        self.add_section("scores", _make_metrics_section, self.results)
        self.add_section("curves", curves.make_curves_section, run_path, self.results)
        get_spec_family(self.run_directory.read_model_spec()).add_report_sections(self)
        write_page(
            run_path / REPORT_FILE_NAME,
            "run",
            run_name=run_path.name,
            record=self.run_directory.read_record(),
            spec=self.run_directory.read_model_spec(),
            sections=self._sections,
            failures=self._failures,
        )

    @contextlib.contextmanager
    def record_failure(self, section_name: str) -> Iterator[None]:
        """Suppresses an exception in the block, logs it, and lists it in the report.

        Args:
            section_name: The section that the block builds.
        """
        try:
            yield
        except Exception as error:  # The block may run user code.
            message = f"{type(error).__name__}: {error}".partition("\n")[0]
            self._failures[section_name] = message
            log.warning("Omitting the report section %r. %s", section_name, message)
            log.debug("Traceback of the failed section:", exc_info=True)

    def add_section(
        self, name: str, make_variables: Callable[..., TemplateValues | None], *arguments: object
    ) -> None:
        """Renders a section and appends it to the report.

        Args:
            name: Selects the template run_{name}.html.
            make_variables: Returns the template's variables, or None to omit the section.
            *arguments: The arguments of `make_variables`.
        """
        with self.record_failure(name):
            if values := make_variables(*arguments):
                self._sections.append(render_template(f"run_{name}", **values))

    def add_sample_sections(
        self, sample: SamplePredictions, activation_model: Model | None = None
    ) -> None:
        """Adds the misclassifications, nearest neighbors and embedding map of a sample of videos.

        Args:
            sample: The model's outputs on the sample.
            activation_model: The video model whose activation maps are shown with its errors.
        """
        self.add_section(
            "misclassifications",
            classification.make_misclassifications_section,
            sample,
            activation_model,
        )
        self.add_section("neighbors", embeddings.make_neighbors_section, sample)
        self.add_section("map", embeddings.make_embedding_map_section, sample)

    @functools.cached_property
    def results(self) -> dict[str, Any]:
        """The contents of results.json."""
        return self.run_directory.read_results() or {}

    @functools.cached_property
    def model(self) -> Any:
        """The model of the newest checkpoint, or None if no family can load it."""
        spec = self.run_directory.read_model_spec()
        if not get_spec_family(spec).matches_spec(spec):
            return None
        return load_model_at_step(self.run_directory, require_latest_step(self.run_directory))


def _make_fold_rows(results: Mapping[str, Any]) -> list[list[Any]]:
    """Returns a header, each fold's values, and their mean and standard deviation, if any."""
    if not (folds := results.get("folds")):
        return []
    header = list(folds[0])
    summary_rows = [
        [statistic, *(results.get(f"{name}_fold_{statistic}", "") for name in header[1:])]
        for statistic in ("mean", "std")
    ]
    return [header, *(list(fold.values()) for fold in folds), *summary_rows]


def _make_metrics_section(results: Mapping[str, Any]) -> TemplateValues:
    """Splits `results` into metrics, which are floats, and entries that describe the protocol."""
    rows = [(name, value, describe_metric(name)) for name, value in results.items()]
    headline_names = select_headline_metrics(results)[:_MAX_HEADLINE_METRIC_COUNT]
    return {
        "results": results,
        "fold_rows": _make_fold_rows(results),
        "headline_metrics": [row for row in rows if row[0] in headline_names],
        "other_metrics": [
            row for row in rows if isinstance(row[1], float) and row[0] not in headline_names
        ],
        "protocol": [row for row in rows if isinstance(row[1], int | str)],
    }
