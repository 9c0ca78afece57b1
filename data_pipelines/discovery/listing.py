"""The result of dataset discovery: videos with labels and splits, not yet decoded."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from data_pipelines.common.errors import InputError
from data_pipelines.discovery.subset import select_listed_videos
from data_pipelines.metadata import Entry, SkippedVideo

_UCF101_SOURCE_PATTERN = re.compile(r"(?:^|/)(v_\w+_g\d\d)_c\d\d(?:\.\w+)?$")


@dataclass(frozen=True)
class Listing:
    """The raw videos of a dataset.

    Attributes:
        format_description: The detected format, for the log, such as "a table".
        entries: The videos.
        classes: The class names, in index order.
        skipped_videos: The videos that are missing or unreadable.
    """

    format_description: str
    entries: tuple[Entry, ...]
    classes: tuple[str, ...] = ()
    skipped_videos: tuple[SkippedVideo, ...] = ()

    def select_subset(self, id_list_path: str | None) -> "Listing":
        """Returns a listing of the videos in an id list.

        Drops `skipped_videos`, since listed ids that match no video are logged separately.

        Args:
            id_list_path: A file with one id per line. If None, returns this listing.
        """
        if id_list_path is None or not self.entries:
            return self
        entries, classes = select_listed_videos(self.entries, self.classes, id_list_path)
        return Listing(self.format_description, entries, classes)


def collect_classes(entries: Iterable[Entry]) -> tuple[str, ...]:
    """Returns the distinct labels, sorted.

    Args:
        entries: The videos whose labels are collected.
    """
    return tuple(sorted({label for entry in entries for label in entry.labels}))


def parse_source_group(video_id: str) -> str | None:
    """Returns the source video of a UCF101 clip, or None for any other video.

    Clips of one source video are similar, so a generated split must keep them together.

    Args:
        video_id: An id such as "Archery/v_Archery_g01_c02.avi".
    """
    match = _UCF101_SOURCE_PATTERN.search(video_id)
    return match[1] if match else None


def check_class_spelling(path: str, classes: tuple[str, ...]) -> None:
    """Raises InputError if two class names differ only in case or whitespace.

    Args:
        path: The dataset's path, for the error message.
        classes: The class names.
    """
    labels_by_normalized_name: dict[str, str] = {}
    for label in classes:
        previous = labels_by_normalized_name.setdefault(" ".join(label.casefold().split()), label)
        if previous != label:
            raise InputError(
                f"{path} has the labels '{previous}' and '{label}', which differ only in case or "
                "whitespace. Spell them identically for one class, or rename one for two classes."
            )
