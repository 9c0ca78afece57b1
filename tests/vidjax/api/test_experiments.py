"""Tests `compare`, `sweep` and subset files."""

import contextlib
import csv
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import vidjax
from data_pipelines.datasets.dataset import open_dataset
from data_pipelines.discovery.subset import select_listed_videos
from data_pipelines.metadata import Entry
from tests.helpers.paths import PROJECT_DIRECTORY
from tests.helpers.recipes import SHALLOW_BACKBONE, TINY_FLAGS
from vidjax.api.sweep import _make_configs
from vidjax.cli import main
from vidjax.configuration.sweeps import read_sweep

SWEEP_PATHS = sorted((PROJECT_DIRECTORY / "configs" / "sweeps").glob("*.toml"))
SWEEP_TEXT = """\
[pre]
config = "rotnet"
set.eval.final = false

[probe]
config = "linear_probe"
init = ["pre", "scratch"]
vary.seed = [0, 1]
"""


def read_sweep_text(text, directory):
    (directory / "study.toml").write_text(text)
    return read_sweep(directory / "study.toml")


def test_sweep_chains_stages_across_datasets_skips_finished_runs_and_compares(
    mixed_format_videos, moving_videos, tmp_path, capsys
):
    (tmp_path / "study.toml").write_text(SWEEP_TEXT)
    command = [
        "sweep",
        f"{tmp_path}/study.toml:small",
        "--workdir",
        str(tmp_path / "out"),
        "--json",
    ]
    command += ["--data", str(moving_videos), "--data", f"pre={mixed_format_videos}", *TINY_FLAGS]
    command += [f"--config.model.backbone={SHALLOW_BACKBONE}"]
    assert main(command) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["run"], row["seed"], row["init"], row["train_videos"]) for row in rows] == [
        ("pre", 0, None, 10),
        ("probe-seed=0-from_pre", 0, "pre", 24),
        ("probe-seed=1-from_pre", 1, "pre", 24),
        ("probe-seed=0-from_scratch", 0, None, 24),
        ("probe-seed=1-from_scratch", 1, None, 24),
    ]
    with (tmp_path / "out" / "summary.csv").open() as file:
        warm_start_summary, scratch_summary = (
            row for row in csv.DictReader(file) if row["score"] == "top_1"
        )
    assert float(warm_start_summary["mean"]) == pytest.approx(
        (rows[1]["top_1"] + rows[2]["top_1"]) / 2
    )
    assert scratch_summary["runs"] == "2"
    assert Image.open(tmp_path / "out" / "comparison.png").convert("L").getextrema()[0] < 100

    shutil.rmtree(tmp_path / "out" / rows[-1]["run"])
    assert main(command) == 0
    assert capsys.readouterr().err.count("is finished already") == 4


def test_compare_escapes_run_name_when_it_looks_like_formula(tiny_run, classifier_run, tmp_path):
    shutil.copytree(tiny_run.path, tmp_path / "=1+$\\frac$")
    shutil.copytree(classifier_run.path, tmp_path / "b")
    rows = vidjax.compare(tmp_path, tmp_path / "out")
    assert [row["recipe"] for row in rows] == ["transrank:small", "finetune:small"]
    assert "\n'=1+$" in (tmp_path / "out" / "comparison.csv").read_text()


@pytest.mark.parametrize("variants", ["", "small"])
@pytest.mark.parametrize("sweep_path", SWEEP_PATHS, ids=lambda path: path.stem)
def test_built_in_sweep_is_valid_and_has_no_duplicate_runs(sweep_path, variants):
    jobs = read_sweep(sweep_path)
    configs = _make_configs(jobs, variants, {})
    runs = {
        (json.dumps(config.to_flat_dict()), job.init and job.init.name)
        for job, config in zip(jobs, configs, strict=True)
    }
    assert len(runs) == len(jobs) > 1


def test_read_sweep_inherits_seed_and_pairs_splits_when_both_stages_vary(tmp_path):
    text = """
        [a]
        config = "moco"
        vary = { seed = [3, 4], data.split = [1, 2] }
        [b]
        config = "finetune"
        init = "a"
        data = "clips"
        vary.data.split = [1, 2]
    """
    child_jobs = [job for job in read_sweep_text(text, tmp_path) if job.stage == "b"]
    assert [job.overrides for job in child_jobs] == [job.init.overrides for job in child_jobs]
    assert (len(child_jobs), child_jobs[0].data) == (4, str(tmp_path / "clips"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no runs"),
        ("[a", "not valid TOML"),
        ('config = "moco"', "inside a stage's table"),
        ('[a]\nconfgi = "moco"', "Did you mean 'config'"),
        (SWEEP_TEXT.replace('"pre", "s', '"pree", "s'), r"\[probe\].*Did you mean 'pre'"),
        (SWEEP_TEXT.replace("[0, 1]", "[]"), "no values"),
        (SWEEP_TEXT.replace("[0, 1]", "[0, 0]"), "has a duplicate run"),
        (
            SWEEP_TEXT + "".join(f"vary.x{index} = [1, 2]\n" for index in range(40)),
            "at most 10,000",
        ),
    ],
)
def test_read_sweep_raises_when_file_is_invalid(tmp_path, text, message):
    with pytest.raises(vidjax.InputError, match=message):
        read_sweep_text(text, tmp_path)


TOML_VALUES = st.sampled_from(
    ['"moco"', '"a"', '""', "[]", '["a", 1]', "[[1]]", "3", "{}", "{x = [1]}", "{x = {}}"]
)
STAGE_KEYS = st.sampled_from(
    ["config", "init", "data", "set", "vary", "cases", "cases.x", "vary.seed"]
)


@given(st.lists(st.dictionaries(STAGE_KEYS, TOML_VALUES), max_size=2))
def test_read_sweep_returns_valid_names_or_raises_input_error(tmp_path_factory, stages):
    lines = [
        line
        for name, stage in zip("ab", stages, strict=False)
        for line in (
            f"[{name}]",
            *(f"{key} = {value}" for key, value in ({"config": '"moco"'} | stage).items()),
        )
    ]
    with contextlib.suppress(vidjax.InputError):
        jobs = read_sweep_text("\n".join(lines), tmp_path_factory.getbasetemp())
        assert all(job.name and "/" not in job.name for job in jobs)


@pytest.mark.parametrize(
    "line",
    [
        "-ab_C",
        "-ab_C_000010_000020.mp4",
        "run/-ab_C_000010_000020.avi 7",
        '"-ab_C";run',
        "train\\run\\-ab_C_000010_000020",
    ],
)
def test_select_listed_videos_matches_common_id_formats(tmp_path, line):
    entries = [
        Entry(f"train/{name}", "", (name[:3],))
        for name in ("run/-ab_C_000010_000020.mp4", "sit/x.mp4")
    ]
    (tmp_path / "ids.txt").write_text(f"# A title\r\n\r\n {line} \r\n")
    assert select_listed_videos(entries, ("run", "sit"), str(tmp_path / "ids.txt")) == (
        (entries[0],),
        ("run",),
    )


def test_subset_filters_raw_and_prepared_videos(moving_videos, tmp_path):
    (subset_path := tmp_path / "ids.txt").write_text("across/0\ndown/0\nstill/8.mp4\n")
    assert vidjax.prepare(moving_videos, tmp_path / "few", subset=subset_path)["videos"] == 3
    vidjax.prepare(moving_videos, tmp_path / "all")
    for data in moving_videos, tmp_path / "all":
        info = open_dataset(data, 20, subset=subset_path).info
        assert (info.train_size, info.eval_size) == (2, 1)
    subset_path.write_text("nothing")
    with pytest.raises(vidjax.InputError, match="matches none of the videos"):
        open_dataset(moving_videos, 20, subset=subset_path)


@pytest.mark.parametrize(
    ("parent_table", "child_line", "expected_splits"),
    [("set", "vary.data.split = [1, 2, 3]", "123"), ("vary", "", "2")],
)
def test_read_sweep_inherits_split_without_pairing_when_one_stage_varies_it(
    tmp_path, parent_table, child_line, expected_splits
):
    text = (
        f'[a]\nconfig = "moco"\n{parent_table}.data.split = 2\n'
        f'[b]\nconfig = "moco"\ninit = "a"\n{child_line}'
    )
    assert [job.overrides["data.split"] for job in read_sweep_text(text, tmp_path)[1:]] == list(
        expected_splits
    )
