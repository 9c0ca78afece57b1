"""Tests the YouTube-8M metrics and `score` against worked examples and reference code."""

import contextlib
import hashlib
import json

import numpy as np
import pytest
from etils import epath
from hypothesis import given
from hypothesis import strategies as st

import vidjax
from data_pipelines.youtube8m import submission_format
from tests.helpers.youtube8m import make_random_codes, make_record, open_shard_dataset, write
from vidjax.inference.predictions import find_top_indices
from vidjax.youtube8m import streaming_map
from vidjax.youtube8m.evaluator import VideoMetricsReducer

SUBMISSION = "VideoId,LabelConfidencePairs\na,0 0.9 2 0.7 1 0.2\n-b,0 0.8 1 0.6\n"
LABELS = "a,0 1\n-b,1 3\n"
EXPECTED_METRICS = {
    "gap": (1 + 2 / 4 + 3 / 5) / 4,
    "hit_at_1": 0.5,
    "hit_at_5": 1,
    "perr": 0.5,
    "map_at_20": (1 + 1 + 0) / 3,
}


def score_text(directory, submission=SUBMISSION, labels=LABELS):
    (directory / "predictions.csv").write_bytes(submission.encode())
    (directory / "labels.csv").write_bytes(labels.encode())
    return vidjax.score(directory / "predictions.csv", directory / "labels.csv")


def compute_reference_precision(scores, is_relevant, positive_count):
    """Computes the average precision from its definition."""
    return (
        sum(is_relevant[scores >= score].mean() for score in scores[is_relevant]) / positive_count
    )


def compute_bucketed_precision(scores, is_relevant):
    """Computes the paper's average precision, over scores rounded to 10,000 buckets."""
    buckets = np.rint(scores * 1e4)
    total = 0.0
    previous_recall = 0.0
    for threshold in sorted(set(buckets) - {0}, reverse=True):
        retrieved = is_relevant[buckets >= threshold]
        total += retrieved.mean() * (retrieved.sum() / is_relevant.sum() - previous_recall)
        previous_recall = retrieved.sum() / is_relevant.sum()
    return total


@pytest.mark.parametrize("buffer_size", [2**26, 500])
def test_video_metrics_reducer_matches_reference_implementations(monkeypatch, buffer_size):
    monkeypatch.setattr(streaming_map, "_MAX_BUFFERED_SCORE_COUNT", buffer_size)
    rng = np.random.default_rng(0)
    multi_hot = rng.random((90, 40)) < np.linspace(0.2, 0, 40)
    multi_hot[:, 0] |= ~multi_hot.any(1)
    scores = rng.random(multi_hot.shape) ** np.where(multi_hot, 5, 20)
    labels = np.sort(np.where(multi_hot, np.arange(40), -1), axis=1)[:, ::-1][:, :12]
    reducer = VideoMetricsReducer(["even", "odd"] * 20)
    pass_count = 0
    needs_pass = True
    while needs_pass:
        for start in range(0, 90, 7):
            reducer.add("eval", (scores[start : start + 7], {"labels": labels[start : start + 7]}))
        pass_count += 1
        needs_pass = reducer.wants_another_pass()
    assert pass_count == (2 if buffer_size == 500 else 1)

    ranks = (-scores).argsort(1).argsort(1)
    is_top = ranks < 20
    positive_classes = np.flatnonzero(multi_hot.any(0))
    columns = [
        (scores[:, index], multi_hot[:, index], is_top[:, index]) for index in positive_classes
    ]
    expected = {
        "gap": compute_reference_precision(scores[is_top], multi_hot[is_top], multi_hot.sum()),
        "hit_at_1": multi_hot[ranks == 0].mean(),
        "hit_at_5": (multi_hot & (ranks < 5)).any(1).mean(),
        "perr": (
            (multi_hot & (ranks < multi_hot.sum(1, keepdims=True))).sum(1) / multi_hot.sum(1)
        ).mean(),
        "map": np.mean(
            [
                compute_reference_precision(column, is_positive, is_positive.sum())
                for column, is_positive, _ in columns
            ]
        ),
        "map_at_20": np.mean(
            [
                compute_reference_precision(
                    column[is_kept], is_positive[is_kept], is_positive.sum()
                )
                for column, is_positive, is_kept in columns
            ]
        ),
        "map_bucketed": np.mean(
            [compute_bucketed_precision(column, is_positive) for column, is_positive, _ in columns]
        ),
    }
    metrics = reducer.result()
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-12)
    assert len({round(metrics[name], 6) for name in ("map", "map_at_20", "map_bucketed")}) == 3
    is_odd_top = is_top & (np.arange(40) % 2 == 1)
    gap = compute_reference_precision(
        scores[is_odd_top], multi_hot[is_odd_top], multi_hot[:, 1::2].sum()
    )
    assert metrics["per_category"].rows[1][:3] == (
        "odd",
        multi_hot[:, 1::2].any(1).sum(),
        round(gap, 6),
    )


@given(st.lists(st.integers(0, 3), min_size=1, max_size=9), st.integers(1, 12))
def test_find_top_indices_returns_lowest_index_first_when_scores_tie(scores, count):
    scores = np.array([scores, scores[::-1]], float)
    assert (find_top_indices(scores, count) == np.argsort(-scores, kind="stable")[:, :count]).all()


@pytest.mark.parametrize(
    "text",
    [
        SUBMISSION,
        SUBMISSION.replace("\n-b", "\nVideoId,LabelConfidencePairs\n-b"),
        "\ufeff" + SUBMISSION.replace("\n", "\r\n\r\n"),
        SUBMISSION.partition("\n")[2],
        "My run, 2018\n;;\n"
        + SUBMISSION.replace(",", ";")
        .replace("\n", ";\n")
        .upper()
        .replace("\nA", "\na")
        .replace("-B", "-b"),
        'Id,Labels\n"a","1 0.2 0 0.9  2 7e-1"\n-b\t1 0.6 0 0.8\n',
        "a,0 -1 2 -3 1 -9\n-b,0 -2 1 -4\n",
    ],
)
def test_score_matches_worked_example_in_each_csv_dialect(tmp_path, text):
    metrics = score_text(tmp_path, text)
    assert {name: metrics[name] for name in EXPECTED_METRICS} == pytest.approx(EXPECTED_METRICS)


def test_score_counts_missing_video_as_incorrect_and_ignores_unlabeled_video(tmp_path):
    metrics = score_text(tmp_path, SUBMISSION + "z,1 0.99\n", LABELS + "c,2\n")
    assert (metrics["hit_at_1"], metrics["missing_videos"], metrics["unlabelled_videos"]) == (
        1 / 3,
        1,
        1,
    )
    assert metrics["gap"] == pytest.approx(EXPECTED_METRICS["gap"] * 4 / 5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no predictions"),
        ("x,1 0.5\n", "same split"),
        ("a,1 0.5 2\n", "line 1 is not an id"),
        ("a,1 0.5\n-b,NA\n", "line 2: 'NA' is not a class index"),
        ("a,1 nan\n", "line 1 is not an id"),
        ("a,1 0,5\n", "line 1 is not an id"),
        ("a,0.5 1\n", "'0.5' is not a class index"),
        ("a,1 0.5 1 0.4\n", "one class twice"),
        ("a,1 0.5\na,2 0.5\n", "line 2 lists a a second time"),
        ("3,a:0\n", "no segment ratings"),
    ],
)
def test_score_raises_when_submission_is_malformed(tmp_path, text, message):
    with pytest.raises(vidjax.InputError, match=message):
        score_text(tmp_path, text)


TEXT_FRAGMENTS = st.sampled_from(
    ["a", "-b", ",", ";", '"', " ", "\n", "1", "0.5", "inf", ":", "\0", "²", "'"]
)


@given(st.lists(TEXT_FRAGMENTS, max_size=12), st.booleans())
def test_score_returns_valid_gap_or_raises_input_error_for_any_text(
    tmp_path_factory, fragments, is_labels
):
    text = {"labels" if is_labels else "submission": "a," + "".join(fragments)}
    with contextlib.suppress(vidjax.InputError):
        assert 0 <= score_text(tmp_path_factory.getbasetemp(), **text)["gap"] <= 1


@pytest.mark.parametrize("name", ["-ab_C", "=1+1.mp4", 'my "best", yet.mp4', "'=a", " é;|.mp4"])
def test_video_submission_round_trips_id_and_escapes_formulas(tmp_path, name):
    path = epath.Path(tmp_path / "predictions.csv")
    submission_format.write_video_submission(path, [(name, np.array([3]), np.float32([0.1]))])
    ((line, classes, scores),) = submission_format.read_video_submission(str(path))
    assert (line.key, classes.tolist(), np.float32(scores[0])) == (name, [3], np.float32(0.1))
    assert "\n=" not in path.read_text()


def test_score_truncates_segments_before_dropping_unrated_ones(tmp_path, monkeypatch):
    ratings = [(0, 3, 1.0), (5, 3, 0.0), (10, 3, 1.0), (0, 7, 0.0), (0, 8, 1.0)]
    shard = write(
        tmp_path / "validate0.tfrecord",
        [make_record("v", [3], make_random_codes(20, 4), ratings=ratings)],
    )
    (path := tmp_path / "predictions.csv").write_text(
        "Class,Segments\n3,v:5 v:15 v:0 v:0 v:10\n7,v:0\n"
    )
    expected = {"segment_map": (1 / 2 + 2 / 3) / 2, "scored_classes": 1, "missing_classes": 1}
    assert vidjax.score(path, shard) == pytest.approx(expected)
    monkeypatch.setattr(submission_format, "TOP_SEGMENT_COUNT", 3)
    assert vidjax.score(path, shard)["segment_map"] == pytest.approx(1 / 4)


def test_score_matches_official_evaluator(real_data_directory, tmp_path):
    official = json.loads((real_data_directory / "parity" / "youtube8m_metrics.json").read_text())
    source = open_shard_dataset(real_data_directory / official["file"]).hold_out_all().eval
    lines = []
    for name, labels in zip(source.get_ids(), source.labels.to_padded(30), strict=True):
        digests = (hashlib.sha256(f"{name}|{index}".encode()).hexdigest() for index in range(3862))
        scores = np.array([int(digest[:13], 16) / 16**13 for digest in digests])
        scores[labels[labels >= 0]] **= 1 / 1000
        lines.append(
            f"{name}," + " ".join(f"{index} {scores[index]}" for index in np.argsort(-scores)[:20])
        )
    (tmp_path / "predictions.csv").write_text("\n".join(lines))
    metrics = vidjax.score(tmp_path / "predictions.csv", real_data_directory / official["file"])
    metrics["map_top_20"] = metrics["map_at_20"]
    for name in "gap", "hit_at_1", "perr", "map_top_20":
        assert metrics[name] == pytest.approx(official[name], abs=1e-6)
    assert len(metrics["per_category"]) > 20
