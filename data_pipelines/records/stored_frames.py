"""Reads selected frames of a stored video."""

import bisect
import os

import numpy as np

from data_pipelines.metadata import Video
from data_pipelines.records.dmvr import extract_encoded_frames
from data_pipelines.records.frame_table import read_frames
from data_pipelines.records.readers import read_record


def read_stored_frames(
    directory: str, frames_key: str | None, video: Video, frame_indices: np.ndarray
) -> dict[int, bytes]:
    """Returns encoded frames by frame index.

    Reads only those frames from a record that has a frame table, and the full record otherwise.

    Args:
        directory: The directory that the video's record files are relative to.
        frames_key: The feature that holds the frames in TFDS Examples, or None for DMVR's layout.
        video: The stored video.
        frame_indices: The frames to read, of any shape.
    """
    records = video.records
    indices_by_record: dict[int, list[int]] = {}
    for frame_index in sorted(set(frame_indices.ravel().tolist())):
        stop = bisect.bisect_right(records, frame_index, key=lambda record: record.first_frame)
        indices_by_record.setdefault(stop - 1, []).append(frame_index)
    encoded_frames: dict[int, bytes] = {}
    for record_index, record_frame_indices in indices_by_record.items():
        file_name, position, first_frame, table_offset = records[record_index]
        path = os.path.join(directory, file_name)
        local_indices = [frame_index - first_frame for frame_index in record_frame_indices]
        if table_offset:
            images = read_frames(path, position, table_offset, local_indices)
        else:
            payload = read_record(path, position)
            images = extract_encoded_frames(payload, frames_key, local_indices)
        encoded_frames.update(zip(record_frame_indices, images, strict=True))
    return encoded_frames
