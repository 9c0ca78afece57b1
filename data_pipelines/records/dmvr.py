"""Writes DMVR SequenceExamples, and reads frames from them and from TFDS Examples."""

from collections.abc import Iterable, Mapping, Sequence

from data_pipelines.records import frame_table, protos

FRAMES_KEY = "image/encoded"
TIMESTAMPS_KEY = "image/timestamp"
FRAME_RATE_KEY = "image/frame_rate"
VIDEO_ID_KEY = "clip/media_id"
FIRST_FRAME_KEY = "clip/first_frame"
FRAME_TABLE_KEY = "clip/frame_table"
LABEL_INDEX_KEY = "clip/label/index"
LABEL_TEXT_KEY = "clip/label/text"
TIMESTAMP_UNITS_PER_SECOND = 1e6


def encode_record(
    video_id: str,
    labels: Mapping[str, int],
    first_frame: int,
    jpegs: Sequence[bytes],
    times: Iterable[float],
) -> tuple[bytes, int]:
    """Serializes consecutive frames of a video as a DMVR SequenceExample.

    Args:
        video_id: The video's identifier.
        labels: The class index of each of the video's class names.
        first_frame: The index in the video of the first frame.
        jpegs: The encoded frames.
        times: Each frame's time in seconds. It is stored in microseconds.

    Returns:
        The payload, and the frame table's byte offset from the start of the TFRecord record.
    """
    record = protos.parse_sequence_example()
    context = record.context.feature
    feature_lists = record.feature_lists.feature_list
    context[VIDEO_ID_KEY].bytes_list.value.append(video_id.encode(errors="replace"))
    context[FIRST_FRAME_KEY].int64_list.value.append(first_frame)
    context[FRAME_TABLE_KEY].bytes_list.value.append(frame_table.make_placeholder(len(jpegs)))
    for text, index in labels.items():
        context[LABEL_TEXT_KEY].bytes_list.value.append(text.encode(errors="replace"))
        context[LABEL_INDEX_KEY].int64_list.value.append(index)
    frames = feature_lists[FRAMES_KEY].feature
    timestamps = feature_lists[TIMESTAMPS_KEY].feature
    for jpeg, time in zip(jpegs, times, strict=True):
        frames.add().bytes_list.value.append(jpeg)
        timestamps.add().int64_list.value.append(round(time * TIMESTAMP_UNITS_PER_SECOND))
    return frame_table.fill_placeholder(record.SerializeToString(deterministic=True), jpegs)


def extract_encoded_frames(
    payload: bytes, frames_key: str | None, frame_indices: Iterable[int]
) -> list[bytes]:
    """Returns selected frames of a record without decoding them.

    Args:
        payload: The serialized record.
        frames_key: The feature that holds the frames in a TFDS Example, or None for DMVR's layout.
        frame_indices: The indices of the frames within the record.
    """
    if frames_key is None:
        features = (
            protos.parse_sequence_example(payload).feature_lists.feature_list[FRAMES_KEY].feature
        )
        return [features[index].bytes_list.value[0] for index in frame_indices]
    frames = protos.parse_example(payload).features.feature[frames_key].bytes_list.value
    return [frames[index] for index in frame_indices]
