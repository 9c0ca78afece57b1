"""Runs every parser on corrupted samples, with limits on memory and on CPU time per case.

    python -m tests.helpers.fuzzing [CASES_PER_PARSER [SEED]]

A parser may return a result or raise `InputError`. Anything else is printed, and fails the run.
"""

import io
import json
import logging
import os
import pickle
import random
import resource
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from PIL import Image

import vidjax
from data_pipelines.common.errors import InputError
from data_pipelines.datasets.dataset import open_collection
from data_pipelines.datasets.video_source import VideoSource
from data_pipelines.discovery.discover import list_videos
from data_pipelines.preparation.manifest import Origin
from data_pipelines.records import dmvr, protos, tfrecord
from data_pipelines.youtube8m.frame_sampling import load_feature_batch
from data_pipelines.youtube8m.schema import encode_record
from tests.helpers.videos import make_dmvr_record, make_indexed_frame, touch_files
from tests.helpers.youtube8m import make_random_codes, open_shard_dataset

EXTRA_MEMORY_BYTES = 1 << 30
CASE_TIMEOUT_SECONDS = 5
_MAX_PRINTED_FAILURES = 3
_WORDS = [
    *"""path label split start end test , ; | " "" ' / \\ .. ~ ~nobody * # = : - 0 -1 1e99 nan ٣ ²
    999999 99999999999999999999 1:2:3 { } [ ] null""".split(),
    *" \t\n\r\0\x85\ufeff",
]
_TOKENS = [*map(str.encode, _WORDS), b"\xff" * 4, b"\xff\xff\xff\x7f", b"\xff" * 9 + b"\x01"]
_VALUES = [None, True, -1, 2**70, 1e308, float("nan"), "", "a", "\0", "\ud800", "../x", [], {}]


def corrupt_bytes(content, rng):
    """Returns `content` after a few random insertions, replacements or deletions."""
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        start = rng.randrange(len(content) + 1)
        token = rng.choice(_TOKENS)
        excerpt = content[start : start + rng.choice([1, 4, 30])]
        inserted, removed_length = rng.choice(
            [
                (token, 0),
                (token, len(token)),
                (rng.randbytes(1), 1),
                (b"", len(excerpt)),
                (b"", len(content)),
                (rng.choice([token, excerpt]) * rng.choice([2, 50, 20_000]), 0),
            ]
        )
        content = content[:start] + inserted + content[start + removed_length :]
    return content


def corrupt_json_value(value, rng):
    """Returns a JSON value with one nested element dropped, wrapped or replaced."""
    if isinstance(value, dict | list) and value and rng.random() < 0.8:
        key = rng.choice([*value] if type(value) is dict else range(len(value)))
        value = value.copy()
        if rng.random() < 0.15:
            del value[key]
        else:
            value[key] = corrupt_json_value(value[key], rng)
        return value
    return rng.choice([*_VALUES, [value], {"a": value}])


def corrupt_json(content, rng):
    """Corrupts a JSON document's bytes or one of its values."""
    if rng.random() < 0.2:
        return corrupt_bytes(content, rng)
    return json.dumps(corrupt_json_value(json.loads(content), rng)).encode()


def encode_tfrecord(*payloads):
    """Returns the content of a TFRecord file with the given payloads."""
    file = io.BytesIO()
    for payload in payloads:
        tfrecord.write_record(file, payload)
    return file.getvalue()


def corrupt_record(content, rng):
    """Corrupts a record's payload under valid checksums, so that it reaches the proto parser."""
    payload = content[tfrecord.HEADER_BYTES : -4]
    if rng.random() < 0.5:
        return encode_tfrecord(corrupt_bytes(payload, rng))
    record = protos.parse_sequence_example(payload)
    context = record.context.feature
    feature_lists = record.feature_lists.feature_list
    features = [context[key] for key in sorted(context)]
    features += [feature for key in sorted(feature_lists) for feature in feature_lists[key].feature]
    feature = rng.choice(features)
    value_count = rng.choice([0, 1, 1, 3])
    original_values = [*feature.bytes_list.value] or [b""]
    feature.Clear()
    value_list, values = rng.choice(
        [
            (feature.bytes_list, [corrupt_bytes(value, rng) for value in original_values]),
            (feature.int64_list, [rng.choice([-(2**63), -1, 0, 2**19, 2**63 - 1])] * value_count),
            (feature.float_list, [rng.choice([-1, 0, 1e-38, 1e38, float("nan")])] * value_count),
        ]
    )
    value_list.value.extend(values)
    return encode_tfrecord(record.SerializeToString(deterministic=True))


class FuzzTarget(NamedTuple):
    """A parser and its valid input files, of which the first is corrupted."""

    files: dict[str, bytes | str]
    read: Callable[[Path], object]
    corrupt: Callable[[bytes, random.Random], bytes] = corrupt_bytes


def make_list_reader(name=""):
    return lambda directory: list_videos(str(directory / name))


def read_clips(directory):
    collection = open_collection(Origin(path=str(directory), split=None, fps=25, subset=None), 8)
    source = VideoSource(collection, collection.videos, 8)
    for index, video in enumerate(source.videos):
        assert 0 < video.fps < np.inf and len(video.get_frame_times()) == video.frame_count
        source.clips(index, np.array([[0, video.frame_count - 1]]))


def read_features(directory):
    source = open_shard_dataset(directory, eval="*.tfrecord").eval
    batch = load_feature_batch(
        source, np.arange(len(source)), None, sampling="mean", frames=1, audio=True
    )
    assert np.isfinite(batch["frames"]).all()


def make_score_reader(*names):
    return lambda directory: vidjax.score(
        directory / names[0], [directory / name for name in names[1:]]
    )


def encode_image(frame_index, image_format):
    """Returns a small image file that encodes `frame_index`."""
    Image.fromarray(make_indexed_frame(frame_index, (12, 16))).save(
        file := io.BytesIO(), image_format
    )
    return file.getvalue()


def make_targets():
    """Returns the fuzz targets by name. A name is part of its target's random seed."""
    tfds = protos.parse_example()
    tfds.features.feature["video"].bytes_list.value.extend(
        [encode_image(1, "JPEG"), encode_image(2, "PNG")]
    )
    tfds.features.feature["label"].int64_list.value.append(1)
    tfds_features = {
        "video": {"pythonClassName": "Video"},
        "label": {"pythonClassName": "ClassLabel"},
    }
    split = {"name": "train", "shardLengths": ["1"], "filepathTemplate": "{DATASET}.{FILEFORMAT}"}
    tfds_files = {
        "a.tfrecord": encode_tfrecord(tfds.SerializeToString(deterministic=True)),
        "dataset_info.json": json.dumps({"name": "a", "fileFormat": "tfrecord", "splits": [split]}),
        "features.json": json.dumps({"type": "FeaturesDict", "content": tfds_features}),
        "label.labels.txt": "swim\ndive\n",
    }
    prepared_record, _ = dmvr.encode_record(
        "a", {"cat": 0}, 0, [encode_image(1, "JPEG")] * 2, [0, 0.04]
    )

    def encode_feature_shard(has_frames):
        rgb, audio = make_random_codes(9, 8), make_random_codes(9, 4)
        ratings = [(0, 1, True)]
        return encode_tfrecord(
            encode_record("a", [1], rgb, audio, has_frames=has_frames, ratings=ratings)
        )

    video_level_shard = encode_feature_shard(has_frames=False)
    frame_level_shard = encode_feature_shard(has_frames=True)
    something_something = {
        "train.json": '[{"id": "a", "template": "Push [it]"}]',
        "labels.json": '{"Push it": "0"}',
        "test.json": '[{"id": "1"}]',
        "test-answers.csv": "1;Push it\n",
    }
    ucf = {"trainlist01.txt": "A/a.avi 1\nB/b.avi 2\n", "classInd.txt": "1 A\n2 B\n"}
    path_lists = {"train.txt": 'A/a.avi 0 1\n"b c.avi" 1\n', "label_map.txt": "0 x\n1 y\n"}
    kaggle = {"p.csv": "VideoId,LabelConfidencePairs\na,1 0.9 2 0.1\n", "l.csv": "a,1 3\nb,2\n"}
    results = {"r.json": '{"q": {"a": 0.9, "b": 0.1}}', "l.json": '{"q": ["a"]}'}
    benchmarks = {
        "FIVR": {"q": {"ND": ["a"], "IS": ["b"]}},
        "CC_WEB_VIDEO": {"queries": ["q"], "index": {"a": 1, "b": 2}, "excluded": [[2]]}
        | {"ground_truth": [{"1": "E", "2": "X"}]},
        "EVVE": {"queries": ["q"], "database": ["a", "b"]}
        | {"events": {"e": {"queries": ["q"], "positives": ["a"]}}},
    }

    def make_target_per_file(files, read, corrupt=corrupt_bytes):
        corruptors_by_suffix = {".json": corrupt_json, ".tfrecord": corrupt_record}
        return {
            name: FuzzTarget(
                {name: content} | files, read, corruptors_by_suffix.get(Path(name).suffix, corrupt)
            )
            for name, content in files.items()
        }

    table = 'path,label,split,group,start,end\nA/a.avi,"x, y",val,g,1.5,0:02\nb.avi,z,,,,\n'
    kinetics = "label,youtube_id,time_start,time_end\nx,a,1,11\n"
    vocabulary = 'Index,Name,Vertical1\n0,Game,Games\n1,"Car, old",Autos\n'
    return {
        "TFRecord framing": FuzzTarget(
            {"a.tfrecord": encode_tfrecord(prepared_record, prepared_record)}, read_clips
        ),
        "our records": FuzzTarget(
            {"a.tfrecord": encode_tfrecord(prepared_record)}, read_clips, corrupt_record
        ),
        "DMVR": FuzzTarget(
            {"a.tfrecord": encode_tfrecord(make_dmvr_record(0, 1, b"cat", (8, 8), 10))},
            read_clips,
            corrupt_record,
        ),
        **{
            f"TFDS {name}": target
            for name, target in make_target_per_file(tfds_files, read_clips).items()
        },
        "video-level records": FuzzTarget(
            {"a.tfrecord": video_level_shard}, read_features, corrupt_record
        ),
        "frame-level records": FuzzTarget(
            {"a.tfrecord": frame_level_shard}, read_features, corrupt_record
        ),
        "vocabulary": FuzzTarget(
            {"vocabulary.csv": vocabulary, "a.tfrecord": video_level_shard}, read_features
        ),
        **make_target_per_file(kaggle, make_score_reader("p.csv", "l.csv")),
        "segments": FuzzTarget(
            {"p.csv": "Class,Segments\n1,a:0 b:5\n", "a.tfrecord": frame_level_shard},
            make_score_reader("p.csv", "a.tfrecord"),
        ),
        "table": FuzzTarget({"t.csv": table}, make_list_reader("t.csv")),
        "ids and paths": FuzzTarget(
            {"t.txt": "one\tA/a.avi\ntwo b.avi\n"}, make_list_reader("t.txt")
        ),
        "synonyms": FuzzTarget(
            {"labels.csv": "Tags;File;begin_ms;length_ms\n\"['x', 'y']\";a.avi;0;900\n"},
            make_list_reader(),
        ),
        "JSON lines": FuzzTarget(
            {"metadata.jsonl": '{"file_name": "A/a.avi", "label": ["x", 1.0], "end": null}\n'},
            make_list_reader(),
        ),
        "rawframe list": FuzzTarget({"val.txt": "A/a 30 0\nB/b c 20 1 2\n"}, make_list_reader()),
        **make_target_per_file(path_lists, make_list_reader()),
        "JSON label map": FuzzTarget(
            {"label_map.json": '{"x": 0, "y": 1}', "val.txt": "A/a.avi 1\n"},
            make_list_reader(),
            corrupt_json,
        ),
        "id list": FuzzTarget(
            {"ids.txt": "A/a.avi,cat\n# b\n"},
            lambda directory: list_videos(str(directory)).select_subset(str(directory / "ids.txt")),
        ),
        **make_target_per_file(ucf, make_list_reader()),
        "HMDB51": FuzzTarget({"A_test_split1.txt": "a.avi 1 \nb.avi 2 \n"}, make_list_reader()),
        "Kinetics": FuzzTarget({"val.csv": kinetics}, make_list_reader()),
        **make_target_per_file(something_something, make_list_reader()),
        **make_target_per_file(results, make_score_reader("r.json", "l.json")),
        **{
            f"{name}{suffix}": FuzzTarget(
                {f"b{suffix}": dump(labels)} | results,
                make_score_reader("r.json", f"b{suffix}"),
                corrupt,
            )
            for name, labels in benchmarks.items()
            for suffix, dump, corrupt in [
                (".json", json.dumps, corrupt_json),
                (".pickle", pickle.dumps, corrupt_bytes),
            ]
        },
    }


def write_valid_files(target, directory):
    """Writes the target's files, checks that they parse, and returns the path to corrupt."""
    directory.mkdir()
    for name, content in target.files.items():
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    if not any(name.endswith(".tfrecord") for name in target.files):
        touch_files(directory, "A/a.avi")
    target.read(directory)  # If the valid files were rejected, every case would pass vacuously.
    return directory / next(iter(target.files))


class CaseTimeoutError(BaseException):
    """Derives from BaseException, so that no parser catches it."""


def raise_timeout(*_):
    raise CaseTimeoutError


def fuzz_target(name, target, path, *, case_count, seed):
    """Returns the counts of cases that were read, were rejected, and failed."""
    valid_content = path.read_bytes()
    counts = {"read": 0, "rejected": 0, "failed": 0}
    for case in range(case_count):
        content = target.corrupt(valid_content, random.Random(f"{seed} {name} {case}"))
        path.write_bytes(content)
        os.utime(path, (case, case))  # Invalidates the cached index of the previous case.
        signal.setitimer(signal.ITIMER_PROF, CASE_TIMEOUT_SECONDS)
        try:
            target.read(path.parent)
            counts["read"] += 1
        except (Exception, CaseTimeoutError) as error:
            is_rejection = (
                isinstance(error, InputError) and type(error.__context__) is not MemoryError
            )
            counts["rejected" if is_rejection else "failed"] += 1
            if not is_rejection and counts["failed"] <= _MAX_PRINTED_FAILURES:
                print(f"{name}, case {case}: {content[:200]!r}\n{traceback.format_exc(-2)[-600:]}")
        signal.setitimer(signal.ITIMER_PROF, 0)
    return counts


def main(case_count=1000, seed=0):
    """Fuzzes every target, and returns whether any case failed."""
    logging.disable()
    signal.signal(signal.SIGPROF, raise_timeout)
    with tempfile.TemporaryDirectory() as directory:
        os.environ["VIDJAX_CACHE"] = f"{directory}/cache"
        targets = make_targets()
        paths = [
            write_valid_files(target, Path(directory, str(index)))
            for index, target in enumerate(targets.values())
        ]
        max_memory_bytes = psutil.Process().memory_info().vms + EXTRA_MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (max_memory_bytes, max_memory_bytes))
        failure_count = 0
        for (name, target), path in zip(targets.items(), paths, strict=True):
            counts = fuzz_target(name, target, path, case_count=case_count, seed=seed)
            print(f"{name}:", counts, flush=True)
            failure_count += counts["failed"]
    return bool(failure_count)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
