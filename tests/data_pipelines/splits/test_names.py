"""Tests the recognition of recordings by name."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_pipelines.splits.components import partition_by_key
from data_pipelines.splits.names import infer_recording_names

LOCATIONS = "beach", "park", "garden", "kitchen", "old town", "hall"


def find_first_indices(ids, labels):
    """Returns the index of the first clip of each clip's recording."""
    names = infer_recording_names(ids, [(label,) for label in labels], [False] * len(ids))
    return partition_by_key(names).tolist()


@pytest.mark.parametrize("spans_classes", [False, True])
@pytest.mark.parametrize(
    "template",
    [
        "{label}/recording{recording}_{clip:03d}.mp4",
        "{label}/recording_{recording}_{clip}.mp4",
        "{label}/video{recording}_c{clip:02d}.avi",
        "{label}/Session {recording} part{clip}.MOV",
        "{label}/{location}Part{clip}.mp4",
        "{label}/match{recording}-seg-{clip:03d}.mp4",
        "{label}/{location} clip {clip}.mp4",
        "{label}/{location}_{clip:03d}.mp4",
        "{label}/{location} ({clip}).mp4",
        "{label}/{location}.{clip:03d}.ts",
        "{label}/{location}_{clip}of4.mp4",
        "{label}/{location}-Scene-{clip:03d}.mp4",
        "{label}/scene{recording}_clip{clip}.mp4",
        "{label}/clip{recording}_{clip:03d}.mp4",
        "{label}/clip{clip}_session{recording}.mp4",
        "{label}/session{recording}_{clip:03d}_{label}.mp4",
        "{label}/{label}_session{recording}_{clip:03d}.mp4",
        "{label}/IMG_000{recording}_{clip:02d}.MOV",
        "{label}/VID_20240105_12000{recording}_{clip:03d}.mp4",
        "{label}/GX0{clip}012{recording}.MP4",
        "{label}/-aB{recording}xQ_z9Lk_0004{clip}7_0005{clip}7.mp4",
        "{label}/{location}_{clip}0.5-{clip}9.5.mp4",
        "{label}/{location}_{label}_u_nm_np{clip}_fr_med_{clip}.avi",
        "{label}/day{recording}/{clip:04d}.mp4",
        "train/day{recording}/{label}/clip_{clip}.mp4",
        "{label}/session{recording}_{clip}",
        "{label}/session{recording}_{clip}.mp4@0-2.5",
        "{label}/{location}{clip:03d}.mp4",
        "{label}/match{recording}_rally{clip}.mp4",
        "{label}/match_{recording}_p{clip}.mp4",
        "{label}/{location}_{clip}0s.mp4",
        "{label}/{location}_start{clip}0_end{clip}9.mp4",
        "{label}/{location}_{clip:03d}_720p.mp4",
        "{label}/match{recording}_{clip}_rgb_h264.mp4",
        "{label}/{location}_00-0{clip}-30.mp4",
        "{label}/{location}-0{clip}.00.01.250-0{clip}.00.05.000.mp4",
        "{label}/2024-01-05 12-00-0{recording}-00.0{clip}.01.250-00.0{clip}.05.000-seg{clip}.mp4",
        "{label}/2024-01-05_00-1{recording}-00_{clip:03d}.mp4",
        "{label}/day{recording}/{location}{clip:03d}.mp4",
        "{label}/录像{recording}_{clip}.mp4",
    ],
)
def test_clips_are_grouped_when_names_differ_in_clip_number(template, spans_classes):
    clips = [(recording, clip) for recording in range(6) for clip in range(1, 5)]
    labels = [
        ("cat", "dog")[(clip if spans_classes else recording) % 2] for recording, clip in clips
    ]
    ids = [
        template.format(label=label, recording=recording, clip=clip, location=LOCATIONS[recording])
        for label, (recording, clip) in zip(labels, clips, strict=True)
    ]
    assert find_first_indices(ids, labels) == [4 * recording for recording, _ in clips]


@pytest.mark.parametrize(
    "template",
    [
        "{label}/{label}_{index:03d}.mp4",
        "{label}/{label}_clip_{index}.mp4",
        "{label}/{label}{index}.mp4",
        "{label}/my {label}s-{index}.mp4",
        "{label}/IMG_{index:04d}.MOV",
        "{label}/video_{index}.mp4",
        "{label}/recording_{index}.mp4",
        "{label}/clip {index}.mp4",
        "{label}/{index:04d}.mp4",
        "{label}/dataset2_{index:04d}.mp4",
        "{label}/VID_20240105_1200{index:02d}.mp4",
        "{label}/PXL_20240105_1200{index:02d}123.mp4",
        "{label}/2024-01-05 12-00-{index:02d}.mkv",
        "{label}/2024-01-{index:02d}.mp4",
        "{label}/Screen Recording 2024-01-05 at 9.41.{index:02d}.mov",
        "{label}/VID-20240105-WA{index:04d}.mp4",
        "{label}/GOPR{index:04d}.MP4",
        "videos/{label}/{index}.mp4",
        "videos/{index}.mp4",
        "{label}/{label}{index:03d}.mp4",
        "{label}/subject{index:03d}.mp4",
        "{label}/subject_{index}_view{parity}.mp4",
        "{label}/VID-2024010{parity}-WA{index:04d}.mp4",
        "{label}/2024-1{parity}-{index:02d}_front.mp4",
        "data-0000{parity}-of-00002#{index}",
    ],
)
def test_clips_are_not_grouped_when_names_only_count_videos(template):
    labels = ["cat", "dog"] * 12
    ids = [
        template.format(label=label, index=index + 1, parity=index // 2 % 2)
        for index, label in enumerate(labels)
    ]
    assert find_first_indices(ids, labels) == list(range(24))


@pytest.mark.parametrize("label", ["cat", "cats"])
@pytest.mark.parametrize("separator", ["_", ""])
def test_generic_prefixes_are_not_recordings_when_a_class_mixes_them(label, separator):
    prefixes = "IMG", "DSC", "cat", "pexels", "YouTube"
    ids = [f"{label}/{name}{separator}{index:03d}.mp4" for name in prefixes for index in range(3)]
    assert find_first_indices(ids, [label] * 15) == list(range(15))


@pytest.mark.parametrize(
    ("prefixes", "is_recording"),
    [(("cat", "dog", "bird"), False), (("match1", "match2"), True), (LOCATIONS, True)],
)
def test_frequent_word_is_not_a_recording_when_videos_are_unlabeled(prefixes, is_recording):
    ids = [f"{prefix}_{index:03d}.mp4" for prefix in prefixes for index in range(4)]
    names = infer_recording_names(ids, [()] * len(ids), [False] * len(ids))
    assert partition_by_key(names).max() == len(ids) - (4 if is_recording else 1)


@pytest.mark.parametrize("name", ["talk1", "talk001"])
def test_uncut_recording_is_grouped_with_its_clips(name):
    ids = [f"{name}.mp4", f"{name}_001.mp4", f"{name}_002.mp4", "talk2.mp4"]
    assert find_first_indices(ids, ["a"] * 4) == [0, 0, 0, 3]


def test_explicit_group_overrides_ambiguous_names():
    ids = [f"batch{index % 2}/{index}.mp4" for index in range(6)]
    assert infer_recording_names(ids, [("a",)] * 6, [True] * 6) == [None] * 6


@given(st.lists(st.tuples(st.text("c1_-/.@#a "), st.text("a1_")), max_size=8))
def test_recording_names_do_not_depend_on_order(rows):
    def infer_names(rows):
        ids, label_sets = [name for name, _ in rows], [(label,) for _, label in rows]
        return infer_recording_names(ids, label_sets, [False] * len(rows))

    assert infer_names(rows) == infer_names(rows[::-1])[::-1]
