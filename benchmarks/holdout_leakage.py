"""Measures how many held-out clips share a known recording with a training clip.

    python -m benchmarks.holdout_leakage DATA [SPLIT]

DATA is UCF101, or a table whose `group` column names each clip's source video. The split is given
neither those groups nor the data's own splits. SPLIT restricts the clips, as in `train`.
"""

import dataclasses
import sys
from collections.abc import Sequence

import numpy as np

from data_pipelines.discovery.discover import list_videos
from data_pipelines.metadata import DEFAULT_FPS, Entry, Video
from data_pipelines.preparation.scene_signatures import compute_entry_signatures
from data_pipelines.preparation.shard_writer import compute_source_digest
from data_pipelines.splits.holdout import split_videos

_RENAMING_COUNT = 20


def read_videos(entries: Sequence[Entry]) -> list[Video]:
    """Returns each clip's labels, digest and scene signature."""
    digests = list(map(compute_source_digest, entries))
    signatures = compute_entry_signatures(dict(zip(digests, entries, strict=True)))
    return [
        Video(
            id=entry.id,
            frame_count=1,
            fps=entry.fps,
            size=(1, 1),
            stored_size=(1, 1),
            digest=digest,
            records=(),
            labels=entry.labels,
            scene_signature=signatures[digest],
        )
        for entry, digest in zip(entries, digests, strict=True)
    ]


def make_names(
    videos: Sequence[Video], groups: Sequence[str], keeps_recording: bool, seed: int
) -> list[str]:
    """Returns random ids: RECORDING_CLIP.mp4 if `keeps_recording`, and otherwise CLIP.mp4."""
    rng = np.random.default_rng(seed)
    recordings = sorted(set(groups))
    numbers = dict(zip(recordings, rng.permutation(len(recordings)), strict=True))
    prefixes = [f"recording{numbers[group]}_" if keeps_recording else "" for group in groups]
    clips = zip(videos, prefixes, rng.permutation(len(videos)), strict=True)
    return [f"{video.labels[0]}/{prefix}{clip:04d}.mp4" for video, prefix, clip in clips]


def measure_split(
    videos: Sequence[Video], ids: Sequence[str], groups: Sequence[str]
) -> tuple[float, float, bool]:
    """Returns the leakage, the held-out fraction, and whether both sides have every class."""
    group_by_id = dict(zip(ids, groups, strict=True))
    split = split_videos(
        [dataclasses.replace(video, id=name) for video, name in zip(videos, ids, strict=True)]
    )
    train_groups = {group_by_id[video.id] for video in split.train}
    leakage = np.mean([group_by_id[video.id] in train_groups for video in split.holdout])
    train_labels, holdout_labels = (
        {video.labels for video in side} for side in (split.train, split.holdout)
    )
    return float(leakage), len(split.holdout) / len(videos), train_labels == holdout_labels


def main(data_path: str, split: str | None = None) -> None:
    listing = list_videos(data_path, None, DEFAULT_FPS)
    entries = [entry for entry in listing.entries if split in (None, entry.split)]
    videos = read_videos(entries)
    groups = [entry.group or entry.id for entry in entries]
    seeds = range(_RENAMING_COUNT)
    named_ids = [make_names(videos, groups, True, seed) for seed in seeds]
    hidden_ids = [make_names(videos, groups, False, seed) for seed in seeds]
    unsigned_videos = [dataclasses.replace(video, scene_signature="") for video in videos]
    conditions = {
        "original names": (videos, [[video.id for video in videos]]),
        "recordingN_CLIP names": (videos, named_ids),
        "names hidden": (videos, hidden_ids),
        "names hidden, content ignored": (unsigned_videos, hidden_ids),
    }
    print("| Condition | Mean leakage | Maximum | Held out | Every class on both sides |")
    print("|---|---|---|---|---|")
    for name, (condition_videos, id_lists) in conditions.items():
        rows = [measure_split(condition_videos, ids, groups) for ids in id_lists]
        leakages, fractions, has_every_class = np.transpose(rows)
        print(
            f"| {name} | {leakages.mean():.2f} | {leakages.max():.2f} | {fractions.mean():.3f} "
            f"| {'yes' if has_every_class.all() else 'no'} |"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
