"""Reads the frames in a TFDS record as a video."""

import dataclasses

from data_pipelines.decoding.image_sequence import ImageSequenceReader
from data_pipelines.metadata import Entry, SourceRecord
from data_pipelines.records import protos
from data_pipelines.records.readers import read_record


class RecordFrameReader(ImageSequenceReader):
    """An image sequence reader whose images come from a TFDS record."""

    def __init__(self, entry: Entry, record: SourceRecord) -> None:
        """Reads the record into memory.

        Args:
            entry: The video, whose `path` is the shard.
            record: The location of its frames in the shard.
        """
        example = protos.parse_example(read_record(entry.path, record.position))
        self._encoded_frames = example.features.feature[record.frames_key].bytes_list.value
        frame_names = tuple(map(str, range(len(self._encoded_frames))))
        super().__init__(dataclasses.replace(entry, frame_names=frame_names))

    def _read_encoded_image(self, name: str) -> bytes:
        return self._encoded_frames[int(name)]
