"""The report's FLOP budget applies on accelerators, where XLA has no cost analysis."""

import dataclasses

import jax

import vidjax
from vidjax.api.datasets import open_config_dataset
from vidjax.configuration import Config
from vidjax.inference.view_protocol import ViewProtocol
from vidjax.reporting.sections.sample_predictions import predict_video_sample
from vidjax.runs.run_directory import RunDirectory
from vidjax.runtime import backend


def test_budget_limits_sample_when_cost_analysis_is_none(special_names_run, monkeypatch):
    record = RunDirectory.open(special_names_run.path).read_record()
    config = Config.from_flat_dict(record.config)
    dataset = open_config_dataset(config, record.data.origin["path"])
    assert len(dataset.train) + len(dataset.eval) > 12
    monkeypatch.setattr(jax.stages.Lowered, "cost_analysis", lambda _: None)
    # If the FLOPs of a video counted as 0 or 1, this budget would admit every video.
    with backend.use_backend(dataclasses.replace(backend.get_backend(), report_flop_budget=1e4)):
        sample = predict_video_sample(
            vidjax.load(special_names_run), ViewProtocol.from_config(config.eval), dataset
        )
    assert len(sample.examples) == 12
