"""Tests the video lists, labels and metrics of the retrieval benchmarks."""

import contextlib
import hashlib
import json
import os
import pickle

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import vidjax
from data_pipelines.discovery.discover import list_videos
from vidjax import InputError
from vidjax.visil.benchmarks import score_results


def make_results(queries, videos, get_relevant_videos):
    """Returns deterministic pseudorandom scores, which are higher for relevant videos."""
    results = {}
    for query in queries:
        relevant_videos = set(get_relevant_videos(query))
        results[query] = {}
        for video in videos:
            digest = hashlib.sha256(f"{query}|{video}".encode()).hexdigest()
            bonus = 0.5 if video in relevant_videos else 0
            results[query][video] = int(digest[:13], 16) / 16**13 + bonus
    return results


def assert_metrics_match(actual, expected):
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-9)


def test_score_results_matches_official_evaluators(real_data_directory):
    def read_json(name):
        return json.loads((real_data_directory / name).read_text())

    expected = read_json("parity/retrieval_map.json")

    labels = read_json("retrieval/fivr_annotation.json")
    subset = read_json("retrieval/fivr5k.json")
    results = make_results(
        subset["queries"],
        subset["database"],
        lambda query: [
            video for label in ("ND", "DS", "CS", "IS") for video in labels[query].get(label, [])
        ],
    )
    for documents in [labels], [subset, labels]:
        metrics = score_results(results, documents)
        assert_metrics_match(metrics, expected["fivr5k_all_db_is_database"])

    labels = read_json("retrieval/cc_web_video.json")
    annotations = dict(zip(labels["queries"], labels["ground_truth"], strict=True))
    results = make_results(
        labels["queries"],
        labels["index"],
        lambda query: [
            video
            for video, label_id in labels["index"].items()
            if annotations[query].get(str(label_id), "X") in "ESLMV"
        ],
    )
    assert_metrics_match(score_results(results, [labels]), expected["cc_web_video"])

    labels = read_json("retrieval/evve.json")
    positives = {
        query: event["positives"]
        for event in labels["events"].values()
        for query in event["queries"]
    }
    results = make_results(labels["queries"], labels["database"], positives.get)
    metrics = score_results(results, [labels])
    map_by_event = {row["event"]: row["map"] for row in metrics["per_event"]}
    assert_metrics_match(map_by_event | {"overall": metrics["map"]}, expected["evve"])

    labels = read_json("retrieval/activity_net.json")
    metrics = score_results(make_results(labels, labels, labels.get), [labels])
    assert_metrics_match(metrics, {"map": expected["activitynet"]["mAP"]})


def test_score_results_keeps_order_of_ties_and_excludes_query():
    results = {"q": {"q": 1, "a": 0.5, "b": 0.5, "c": 0.5}}
    metrics = score_results(results, [{"q": {"ND": ["a", "missing"], "CS": ["c"]}}])
    assert metrics == pytest.approx({"DSVR": 1, "CSVR": 5 / 6, "ISVR": 5 / 6, "queries": 1})


def test_score_results_counts_unranked_videos_when_ranking_is_truncated():
    results = {"p": {"a": 1}, "q": {"c": 1}}
    labels = {"p": ["a", "b"], "q": ["c", "d"]}
    assert score_results(results, [labels])["map"] == 0.5
    assert score_results(results, [labels, {"database": ["a", "b", "c"]}])["map"] == 0.75


def test_score_reads_official_pickle_without_running_code(tmp_path):
    (tmp_path / "results.json").write_text('{"q": {"a": 0.2, "b": 0.9}}')
    labels = {"queries": {"q"}, "database": {"a", "b"}, "annotation": {"e": ({"q"}, {"a"}, set())}}
    (tmp_path / "evve.pickle").write_bytes(pickle.dumps(labels, 2))
    assert vidjax.score(tmp_path / "results.json", tmp_path / "evve.pickle")["map"] == 0.25

    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "side_effect"),)

    (tmp_path / "evve.pickle").write_bytes(pickle.dumps(DirectoryCreator()))
    with pytest.raises(InputError, match="not a pickle of plain data"):
        vidjax.score(tmp_path / "results.json", tmp_path / "evve.pickle")
    assert not (tmp_path / "side_effect").exists()


@pytest.mark.parametrize(
    "text",
    [
        "1\ta b.mp4\nx/2\tc.mp4\n",
        "\ufeff1\ta b.mp4\r\n\r\nx/2\tc.mp4\t\r\n",
        "1 a b.mp4\nx/2   c.mp4",
        'My videos\n\nID;Path\n"1";"a b.mp4"\nx/2;c.mp4\n',
    ],
)
def test_list_videos_parses_id_path_list_in_common_formats(tmp_path, text):
    for name in "a b.mp4", "c.mp4":
        (tmp_path / name).touch()
    (tmp_path / "list.txt").write_bytes(text.encode())
    entries = list_videos(str(tmp_path / "list.txt")).entries
    assert [(entry.id, os.path.basename(entry.path)) for entry in entries] == [
        ("1", "a b.mp4"),
        ("x/2", "c.mp4"),
    ]


@pytest.mark.parametrize(
    ("text", "message"), [("1\tc.mp4\n1\tlist.txt", "second file"), ("1\td.mp4", "None of the")]
)
def test_list_videos_raises_with_cause_when_list_is_invalid(tmp_path, text, message):
    (tmp_path / "c.mp4").touch()
    (tmp_path / "list.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        list_videos(str(tmp_path / "list.txt"))


_KEYS = st.sampled_from("q a b ND queries database events ground_truth index annotation".split())
_JSON_VALUES = st.recursive(
    _KEYS | st.floats() | st.none(),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(_KEYS, children, max_size=4),
    max_leaves=12,
)
_LIST_TOKENS = st.sampled_from(
    ["id", "path", "\t", " ", ",", "\n", "\r", '"', "c.mp4", "\0", ".", "~x"]
)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(_JSON_VALUES, _JSON_VALUES, st.lists(_LIST_TOKENS, max_size=12))
def test_readers_succeed_or_raise_input_error_when_files_are_arbitrary(
    tmp_path, results, labels, tokens
):
    (tmp_path / "c.mp4").touch()
    (tmp_path / "list.txt").write_text("".join(tokens))
    with contextlib.suppress(InputError):
        entries = list_videos(str(tmp_path / "list.txt")).entries
        assert all(os.path.exists(entry.path) for entry in entries)
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    for content in {"q": {"a": 1, "b": 0}}, {"q": results}:
        (tmp_path / "results.json").write_text(json.dumps(content))
        with contextlib.suppress(InputError):
            assert vidjax.score(tmp_path / "results.json", tmp_path / "labels.json")["queries"] == 1


@pytest.mark.parametrize("relevant", [["12"], "12", [12], 12])
def test_score_results_accepts_scalar_and_integer_ids(relevant):
    results = {"q": {"1": 0.9, "12": 0.5, "2": 0.1}}
    assert score_results(results, [{"q": relevant}])["map"] == 0.5
