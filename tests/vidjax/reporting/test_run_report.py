"""Tests the HTML reports of training, adaptation and comparison."""

import csv
import dataclasses
import json
import shutil

import pytest

import vidjax
from tests.helpers import toy_method
from tests.helpers.report_pages import (
    MARKUP_NAME,
    SPECIAL_NAMES,
    UNDECODABLE_NAME,
    decode_images,
    get_displayed_name,
    read_section_ids,
)
from tests.helpers.visil import make_scene, write_videos
from tests.helpers.youtube8m import make_quick_config
from tests.vidjax.visil.test_training import make_visil_config
from vidjax.cli import main
from vidjax.reporting.sections import embeddings


def test_classifier_report_has_all_sections_and_escapes_names(special_names_run, open_report):
    page = open_report(special_names_run.report)
    assert read_section_ids(special_names_run.report.path) == [
        *(
            "scores",
            "curves",
            "views",
            "classes",
            "misclassifications",
            "neighbors",
            "map",
            "settings",
        )
    ]
    assert page.inner_text("h1") == MARKUP_NAME
    names = {*map(get_displayed_name, SPECIAL_NAMES)}
    for selector in ".confusion tbody th", "#classes .rows td:first-child", "#map .legend bdi":
        assert {*page.locator(selector).all_text_contents()} == names
    assert f"{special_names_run.results['top_1']:.3f}" in page.inner_text(".tiles")
    assert all(len(clip) > 1 for clip in decode_images(page, "#views img, #neighbors img"))


def test_confusion_matrix_and_misclassifications_match_run_outputs(special_names_run, open_report):
    page = open_report(special_names_run.report)
    rows = list(csv.reader((special_names_run.path / "confusion.csv").read_text().splitlines()))[1:]
    cells = page.locator(".confusion td").all_text_contents()
    assert [cell or "0" for cell in cells] == [count for row in rows for count in row[1:]]

    data_path = json.loads((special_names_run.path / "config.json").read_text())["data"]["origin"][
        "path"
    ]
    predictions = vidjax.load(special_names_run).predict(f"{data_path}/test", top=1)
    errors = [
        prediction
        for prediction in predictions
        if prediction["labels"][0]["label"] != prediction["video"].split("/")[0]
    ]
    errors.sort(key=lambda prediction: -prediction["labels"][0]["score"])
    assert f"incorrect for {len(errors)} of the 10 " in page.inner_text("#misclassifications p")
    displayed = page.locator("#misclassifications .file bdi").all_text_contents()[
        : min(len(errors), 8)
    ]
    assert (
        displayed
        == [get_displayed_name(prediction["video"].split("/")[1]) for prediction in errors[:8]]
        != []
    )


def test_report_renders_in_sandboxed_iframe_when_displayed_in_notebook(special_names_run, browser):
    page = browser.new_page()
    page.set_content(special_names_run.report._repr_html_())
    assert page.locator("body > *").count() == 1
    assert page.frame_locator("iframe[sandbox='']").locator("h1").inner_text() == MARKUP_NAME
    assert "does not exist" in vidjax.Report("absent.html")._repr_html_()


def test_report_has_metrics_and_curves_when_method_has_no_video(tmp_path, open_report):
    run = vidjax.train(toy_method.make_config(report=True), toy_method.make_data(), tmp_path)
    assert read_section_ids(run.report.path) == ["scores", "curves", "settings"]
    page = open_report(run.report)
    assert f"{run.results['error']:.3f}" in page.inner_text(".tiles")
    assert {"loss", "bias"} <= {*page.locator("#curves b").all_text_contents()}

    run.report.path.write_text("<p>My notes</p>")
    with pytest.raises(vidjax.InputError, match="is not a vidjax report"):
        vidjax.write_report(run, toy_method.make_data())
    assert run.report.path.read_text() == "<p>My notes</p>"


def test_youtube8m_report_keeps_other_sections_when_one_fails(
    shards,
    tmp_path,
    open_report,
    monkeypatch,
    caplog,
    capsys,
):
    with monkeypatch.context() as patch:
        patch.setattr(embeddings, "compute_tsne", lambda vectors: 1 / 0)
        run = vidjax.train(
            make_quick_config("yt8m_logistic", steps=5, report=True), shards, tmp_path
        )
    assert "report section 'map'. ZeroDivisionError" in caplog.text
    assert read_section_ids(run.report.path)[-4:] == [
        "misclassifications",
        "neighbors",
        "failures",
        "settings",
    ]
    assert json.loads((tmp_path / "results.json").read_text())["gap"] == run.results["gap"]

    assert main(["report", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"report": str(tmp_path / "report.html")}
    assert read_section_ids(run.report.path)[-3:] == ["neighbors", "map", "settings"]
    assert open_report(run.report).locator("#map i[title]").count() == 300


def test_visil_report_shows_each_video_with_its_edited_copy(weights, tmp_path, open_report):
    write_videos(tmp_path / "v/train", **{f"v{n}": make_scene(n, 4) for n in range(4)})
    write_videos(tmp_path / "v/test", **{f"v{n}": make_scene(n, 4) for n in range(4, 6)})
    config = make_visil_config(weights, copies=1, comparator=False)
    config.update(steps=2, report=True)
    run = vidjax.train(config, tmp_path / "v", tmp_path / "run")
    assert read_section_ids(run.report.path)[2:] == ["triplets", "neighbors", "map", "settings"]
    assert open_report(run.report).locator("#triplets .matrix img").count() == 6


def test_write_report_raises_when_data_differs_or_run_is_unfinished(special_names_run, tmp_path):
    dataset = toy_method.make_data()
    with pytest.raises(vidjax.InputError, match="needs the run's own data"):
        vidjax.write_report(special_names_run, dataclasses.replace(dataset, classes=("a",)))
    run = shutil.copytree(special_names_run.path, tmp_path / "run")
    (run / "results.json").unlink()
    with pytest.raises(vidjax.InputError, match="is not finished"):
        vidjax.write_report(run)


def test_adaptation_report_shows_corrupted_clips_and_compare_accepts_its_output(
    special_names_run, tmp_path, open_report
):
    runs = shutil.copytree(special_names_run.path, tmp_path / "runs" / SPECIAL_NAMES[2]).parent
    shutil.copytree(special_names_run.path, runs / SPECIAL_NAMES[1])
    path, output_directory = tmp_path / "adapted.html", runs / UNDECODABLE_NAME
    results = vidjax.adapt(
        special_names_run, None, "contrast,gauss", "norm", out=output_directory, report=path
    )
    page = open_report(path)
    displayed = page.locator(".tiles b").all_text_contents()
    assert displayed[:2] == [f"{results[name]:.3f}" for name in ("top_1", "top_1_unadapted")]
    corruptions = page.locator("#examples figcaption > .dim").all_text_contents()
    clips = decode_images(page, "#examples img")
    assert clips
    assert [clip.std((1, 2)).max() < 15 for clip in clips] == [
        name == "contrast" for name in corruptions
    ]

    rows = vidjax.compare(runs, tmp_path / "table", report=path)  # Overwrites a report.
    run_names = open_report(path).locator("#listing td:first-child").all_text_contents()
    assert run_names == [get_displayed_name(row["run"]) for row in rows] and len(rows) == 3


def test_compare_raises_when_output_file_belongs_to_user(special_names_run, tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(vidjax.InputError, match="is not an output of `compare`"):
        vidjax.compare(special_names_run, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["summary.csv"]
