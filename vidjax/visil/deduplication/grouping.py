"""Groups full duplicates. Users delete files based on the result, so uncertain pairs are rejected.

`candidates` proposes pairs, `pair_classifier` classifies each from the index and a few seconds of
pixels, and `selection` chooses the files to keep and verifies all of every other file against them.
"""

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from data_pipelines.common.errors import format_truncated_list
from data_pipelines.common.logging import log, make_progress_bar
from data_pipelines.common.types import JsonObject
from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.preparation.shard_writer import compute_digest_with_fps
from data_pipelines.storage import filesystem
from data_pipelines.storage.paths import is_local
from vidjax.visil.deduplication.candidates import find_candidate_pairs
from vidjax.visil.deduplication.pair_classifier import Containment, classify_pair
from vidjax.visil.deduplication.selection import Member, PairClassifier, select_groups
from vidjax.visil.deduplication.video_file import VideoFile
from vidjax.visil.index.ingestion import is_outdated, make_entry
from vidjax.visil.index.store import IndexItem, IndexStore
from vidjax.visil.model import SimilarityModel

_Groups = Mapping[int, Sequence[Member]]
"""The members of each group, by the video index of its first video."""


def find_duplicates(model: SimilarityModel, store: IndexStore) -> list[dict[str, Any]]:
    """Finds the groups of duplicates in an index.

    Args:
        model: The model that the index was created with.
        store: The index.

    Returns:
        A record for each group, as `Index.duplicates` describes.
    """
    identical_items = _group_identical_items(store)

    @functools.cache
    def classify_sorted_indices(shorter_index: int, longer_index: int) -> Containment | None:
        return classify_pair(model, store, shorter_index, longer_index)

    def classify_indices(*pair: int) -> Containment | None:
        return classify_sorted_indices(
            *sorted(pair, key=lambda index: (store.items[index].duration_seconds, index))
        )

    pairs = find_candidate_pairs(store, sorted(identical_items))
    with make_progress_bar("Comparing", len(pairs), "pair", iterable=pairs, delay=1) as bar:
        containments = [containment for pair in bar if (containment := classify_indices(*pair))]
    groups: dict[int, Sequence[Member]] = {index: [] for index in identical_items}
    components = list(_iter_components(containments))
    with make_progress_bar(
        "Verifying", len(components), "group", iterable=components, delay=1
    ) as bar:
        for component in bar:
            for index in component:
                del groups[index]
            ordered_indices = sorted(
                component,
                key=lambda index: (
                    min(map(_get_mtime_ns, identical_items[index])),
                    _get_name_order(store.items[index]),
                ),
            )
            groups.update(select_groups(store.items, ordered_indices, classify_indices))
    excerpts = _find_excerpts(groups, containments, classify_indices)

    records = []
    for first_index, members in groups.items():
        if members or excerpts[first_index] or len(identical_items[first_index]) > 1:
            records.append(
                _make_record(identical_items, first_index, members, excerpts[first_index])
            )
    return sorted(records, key=lambda record: record["videos"])


def _make_record(
    identical_items: Mapping[int, Sequence[IndexItem]],
    first_index: int,
    members: Sequence[Member],
    excerpts: Mapping[int, Containment],
) -> dict[str, Any]:
    scored_items = [(item, 1.0) for item in identical_items[first_index]]
    uncertain_ids = []
    review = []
    for member in members:
        items = identical_items[member.video_index]
        if member.loss:  # Its identical files are in its own group.
            review.append(
                {
                    "video": items[0].id,
                    "path": items[0].path,
                    "score": member.score,
                    "reason": member.loss,
                }
            )
            continue
        scored_items += [(item, member.score) for item in items]
        if not (member.preference.is_certain and member.preference.margin > 0):
            uncertain_ids += [item.id for item in items]
    if corrupt_ids := [item.id for item, _ in scored_items if item.is_corrupt]:
        log.warning("Truncated or corrupt: %s.", format_truncated_list(corrupt_ids))
    return {
        "videos": [item.id for item, _ in scored_items],
        "paths": [item.path for item, _ in scored_items],
        "scores": [score for _, score in scored_items],
        "facts": [_read_file_metadata(item) for item, _ in scored_items],
        "uncertain": uncertain_ids,
        "review": review,
        "excerpts": [
            {
                "video": item.id,
                "path": item.path,
                "score": containment.score,
                "span": [round(seconds, 2) for seconds in containment.span],
            }
            for index, containment in sorted(excerpts.items())
            for item in identical_items[index]
        ],
    }


def _read_file_metadata(item: IndexItem) -> JsonObject | None:
    """Returns the properties that help a user to choose, or None if there is no file."""
    if not item.path:
        return None
    try:
        file = VideoFile(make_entry(item), item.duration_seconds)
    except UnreadableVideoError:
        return None
    modification_time = datetime.fromtimestamp(_get_mtime_ns(item) / 1e9, UTC)
    return {
        "width": item.size[1],
        "height": item.size[0],
        "fps": round(file.fps, 2),
        "codec": file.codec,
        "bytes": item.byte_count,
        "modified": modification_time.isoformat(timespec="seconds"),
    }


def _get_mtime_ns(item: IndexItem) -> int:
    return filesystem.get_size_and_mtime(item.path)[1] if item.path else 0


def _group_identical_items(store: IndexStore) -> dict[int, list[IndexItem]]:
    """Returns the videos with equal bytes, by the video index of the first of them."""
    indices_by_digest = defaultdict(list)
    for index in _find_deletable_videos(store):
        indices_by_digest[store.items[index].digest].append(index)
    return {
        indices[0]: [store.items[index] for index in indices]
        for indices in indices_by_digest.values()
    }


def _find_deletable_videos(store: IndexStore) -> list[int]:
    """Returns the indices of arrays and of unchanged, fully indexed files, one per inode.

    Deleting the file of a time range, or a frame directory, would delete more than was compared.
    """
    index_by_file: dict[object, int] = {}
    outdated_ids = []
    digest_counts = Counter(store.items[index].digest for index in store.live_indices.values())
    filesystem.prefetch_listings(os.path.dirname(item.path) for item in store.items if item.path)
    live_indices = store.live_indices.values()
    for index in sorted(live_indices, key=lambda index: _get_name_order(store.items[index])):
        item = store.items[index]
        if is_outdated(item) or (digest_counts[item.digest] > 1 and _has_other_bytes(item)):
            outdated_ids.append(item.id)
        elif _is_array_or_full_file(item):
            index_by_file.setdefault(_get_file_key(item.path) if item.path else index, index)
    if outdated_ids:
        log.warning(
            "Skipping %s: moved, deleted or changed since indexing. Run `vidjax index` again.",
            format_truncated_list(sorted(outdated_ids)),
        )
    return list(index_by_file.values())


def _get_file_key(path: str) -> object:
    """Returns a value that is equal for all the links to one file."""
    if not is_local(path):
        return path
    stat = os.stat(path)
    return (stat.st_dev, stat.st_ino) if stat.st_ino else os.path.realpath(path)


def _has_other_bytes(item: IndexItem) -> bool:
    """Hashes a file, since identical files are not decoded and their metadata proves nothing."""
    is_file = bool(item.path) and _is_array_or_full_file(item)
    return is_file and compute_digest_with_fps(make_entry(item)) != item.digest


def _is_array_or_full_file(item: IndexItem) -> bool:
    if not item.path:
        return not item.root
    return filesystem.is_file(item.path) and not item.time_range


def _get_name_order(item: IndexItem) -> tuple[bool, int, str]:
    """Returns a key that sorts a file before a link to it, and "a.mp4" before "a (copy).mp4"."""
    is_link = bool(item.path) and os.path.realpath(item.path or "") != item.path
    return is_link, len(item.id), item.id


def _iter_components(containments: Iterable[Containment]) -> Iterator[set[int]]:
    """Yields the sets of video indices that full duplicates connect."""
    neighbors = defaultdict(set)
    for containment in containments:
        if containment.is_full_duplicate:
            neighbors[containment.shorter_index].add(containment.longer_index)
            neighbors[containment.longer_index].add(containment.shorter_index)
    while neighbors:
        index, pending_indices = neighbors.popitem()
        component = {index}
        while pending_indices:
            component.add(index := pending_indices.pop())
            pending_indices |= neighbors.pop(index, set()) - component
        yield component


def _find_excerpts(
    groups: _Groups,
    containments: Sequence[Containment],
    classify_indices: PairClassifier,
) -> defaultdict[int, dict[int, Containment]]:
    """Returns `{original: {excerpt: containment}}`."""
    original_indices = {
        member.video_index: original for original, members in groups.items() for member in members
    } | {original: original for original in groups}
    excerpts: defaultdict[int, dict[int, Containment]] = defaultdict(dict)
    for containment in containments:
        excerpt_index = containment.shorter_index
        original_index = original_indices[containment.longer_index]
        if original_index in (excerpt_index, original_indices[excerpt_index]):
            continue
        # An excerpt of a duplicate must also be verified against the file that would be kept.
        verified = classify_indices(excerpt_index, original_index)
        if verified and verified.longer_index == original_index and not verified.is_full_duplicate:
            excerpts[original_index][excerpt_index] = verified
    return excerpts
