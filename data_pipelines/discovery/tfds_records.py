"""Lists a TFDS dataset's records as videos to prepare."""

import os
from collections import Counter

from data_pipelines.discovery.listing import Listing
from data_pipelines.metadata import Entry, SourceRecord, VideoCollection


def list_tfds_records(collection: VideoCollection) -> Listing:
    """Returns a listing with one entry per record.

    Args:
        collection: An opened TFDS dataset.
    """
    video_counts = Counter(video.records[0].file for video in collection.videos)
    entries = []
    for video in collection.videos:
        location = video.records[0]
        record = SourceRecord(
            position=location.position,
            frames_key=str(collection.frames_key),
            digest=video.digest,
            shard_video_count=video_counts[location.file],
        )
        entries.append(
            Entry(
                id=video.id,
                path=os.path.join(collection.directory, location.file),
                labels=video.labels,
                split=video.split,
                group=video.group,
                fps=video.fps,
                record=record,
            )
        )
    return Listing(
        format_description="TFDS records",
        entries=tuple(entries),
        classes=collection.classes,
        skipped_videos=collection.skipped_videos,
    )
