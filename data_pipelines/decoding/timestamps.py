"""Turns a stream's timestamps into increasing frame times, and selects a time range of them."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

LOOKAHEAD_COUNT = 18
"""The frames inspected at an irregular timestamp: 16 B-frames and their two references."""
MIN_OVERLAP_SECONDS = 0.05
"""A time range includes a frame that started earlier if it is displayed for longer than this.

At usual frame rates, a range of D seconds thus has D * fps frames wherever it starts.
"""

_EPSILON_SECONDS = 1e-6
_MAX_REGULAR_GAP_PERIODS = 1.5
_RECENT_GAP_COUNT = 9
_MAX_CONTINUOUS_GAP_SECONDS = 10
_MAX_RESUMED_CLOCK_ERROR_SECONDS = 1
# The first or last few frames have neighbors on one side only, so a stray timestamp among them
# looks like a pause. It is stray only if the gap is implausible by all of these measures.
MAX_EDGE_STRAY_COUNT = 4
_MIN_EDGE_GAP_RATIO = 100
MIN_EDGE_GAP_SECONDS = 300
_MIN_DECLARED_EDGE_GAP_SECONDS = 3600


class Timed[Item](NamedTuple):
    """A frame or a packet, with the interval in which it is displayed.

    Attributes:
        time: The start in seconds. NaN if the stream states none.
        duration: The length in seconds. 0 if the stream states none.
        item: The frame or packet.
    """

    time: float
    duration: float
    item: Item


class TimestampRepairer[Item]:
    """Iterates over frames in display order, giving them increasing times.

    A stray timestamp is one that the longest increasing subsequence of its neighbors omits. It is
    replaced by interpolation, and moves no other frame. A jump back that persists is a clock reset,
    after which time continues. A jump forward that persists is a pause, and is kept. Frames are
    buffered only at the start and at an irregular timestamp.
    """

    def __init__(
        self,
        frames: Iterable[Timed[Item]],
        frame_period: float,
        *,
        is_stream_start: bool = True,
        has_decode_order_times: bool = False,
        may_be_concatenated: bool = False,
    ) -> None:
        """Initializes the iterator.

        Args:
            frames: The frames in display order, with the stream's timestamps.
            frame_period: The declared time between frames, in seconds.
            is_stream_start: False if `frames` starts at a seek point.
            has_decode_order_times: Whether unordered timestamps always belong to neighboring
                frames, as in AVI. Otherwise they do only if sorting makes them regular.
            may_be_concatenated: Whether a long jump forward is a clock reset too, as in MPEG-TS.
        """
        self._source = iter(frames)
        self._buffer = deque[Timed[Item]]()
        self._period = frame_period
        self._is_stream_start = is_stream_start
        self._has_decode_order_times = has_decode_order_times
        self._may_be_concatenated = may_be_concatenated
        self._offset = 0.0
        self._previous = -math.inf
        self._previous_duration = 0.0
        self._recent_gaps = deque[float](maxlen=_RECENT_GAP_COUNT)
        self._longest_gap = 0.0

    def __iter__(self) -> Iterator[Timed[Item]]:
        while self._peek_times(1):
            time = self._compute_next_time()
            if self._previous > -math.inf:
                self._recent_gaps.append(gap := time - self._previous)
                self._longest_gap = max(self._longest_gap, gap)
                if len(self._recent_gaps) > MAX_EDGE_STRAY_COUNT:
                    self._period = statistics.median_low(self._recent_gaps)
            _, self._previous_duration, item = self._buffer.popleft()
            self._previous = time
            yield Timed(time, self._previous_duration, item)

    def _peek_times(self, count: int) -> list[float]:
        self._buffer.extend(itertools.islice(self._source, max(count - len(self._buffer), 0)))
        return [frame.time + self._offset for frame in itertools.islice(self._buffer, count)]

    def _compute_next_time(self) -> float:
        is_first = self._previous == -math.inf
        times = self._peek_times(MAX_EDGE_STRAY_COUNT + 2 if is_first else 1)
        expected_time = 0.0 if is_first else self._previous + self._period
        if math.isnan(times[0]):
            return expected_time
        if self._is_regular(times):
            return times[0]

        self._sort_permuted_times()
        times = self._peek_times(LOOKAHEAD_COUNT)
        if is_first:
            return self._compute_first_time(times)
        index = _find_first_consistent_index(times, self._previous, self._period)
        if index is None or self._is_short_rewind(times, index):
            self._offset += expected_time - times[0]
            return expected_time
        gap = times[index] - self._previous
        if index > 0:
            return self._previous + min(self._period, gap / (index + 1))
        if self._offset and gap > _MAX_RESUMED_CLOCK_ERROR_SECONDS > abs(gap - self._offset):
            self._offset = 0.0  # What looked like a reset was a long run of stray timestamps.
            return max(self._buffer[0].time, expected_time)
        is_reset = self._may_be_concatenated and gap > _MAX_CONTINUOUS_GAP_SECONDS
        is_trailing_stray = len(times) <= MAX_EDGE_STRAY_COUNT and _is_edge_gap_implausible(
            gap, self._previous_duration, [self._longest_gap, *_compute_gaps(times)]
        )
        if is_reset or is_trailing_stray:
            self._offset += expected_time - times[0]
            return expected_time
        return times[0]

    def _compute_first_time(self, times: Sequence[float]) -> float:
        gaps = _compute_gaps(times)
        period = statistics.median_low([gap for gap in gaps if gap > 0] or [self._period])
        index = _find_first_consistent_index(times, -math.inf, period) or 0
        if self._is_stream_start:
            for gap_index, gap in enumerate(gaps[index:MAX_EDGE_STRAY_COUNT], start=index):
                duration, later_gaps = self._buffer[gap_index].duration, gaps[gap_index + 1 :]
                is_persistent = times[-1] - times[gap_index] > gap / 2
                if is_persistent and _is_edge_gap_implausible(gap, duration, later_gaps):
                    index = gap_index + 1
        return times[index] - index * min(period, _MAX_REGULAR_GAP_PERIODS * self._period)

    def _is_regular(self, times: Sequence[float]) -> bool:
        """Returns whether `times` continue from the previous frame at about the usual period."""
        max_gap = _MAX_REGULAR_GAP_PERIODS * self._period
        gaps = _compute_gaps(times if self._previous == -math.inf else [self._previous, *times])
        return all(_EPSILON_SECONDS < gap <= max_gap for gap in gaps)

    def _is_short_rewind(self, times: Sequence[float], index: int) -> bool:
        """Returns whether the `index` frames before `times[index]` have no time to be displayed."""
        is_behind = times[0] < self._previous - self._period
        return index > 1 and is_behind and times[index] - self._previous < index * self._period / 2

    def _sort_permuted_times(self) -> None:
        """Sorts the timestamps of the next frames, if they are those frames' in another order."""
        times = self._peek_times(LOOKAHEAD_COUNT)
        if any(map(math.isnan, times)) or times == (sorted_times := sorted(times)):
            return
        count = next(
            count
            for count in range(1, len(times) + 1)
            if max(times[:count]) <= min(times[count:], default=math.inf)
        )
        if self._has_decode_order_times or self._is_regular(sorted_times[:count]):
            for index, time in enumerate(sorted_times[:count]):
                self._buffer[index] = self._buffer[index]._replace(time=time - self._offset)


def _compute_gaps(times: Sequence[float]) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def _find_first_consistent_index(times: Sequence[float], after: float, period: float) -> int | None:
    """Returns the start of the longest increasing subsequence above `after`, if there is one."""
    indices = [index for index, time in enumerate(times) if time > after + _EPSILON_SECONDS]
    if all(gap > 0 for gap in _compute_gaps([times[index] for index in indices])):
        return indices[0] if indices else None
    lengths: dict[int, int] = {}
    for index in reversed(indices):
        later_lengths = (length for later, length in lengths.items() if times[later] > times[index])
        lengths[index] = 1 + max(later_lengths, default=0)
    # Among equally long subsequences, prefers the first frame that is in phase with the others.
    phases = [times[index] - index * period for index in indices]
    phase = statistics.median([*phases, after + period] if after > -math.inf else phases)
    return min(
        indices, key=lambda index: (-lengths[index], abs(times[index] - index * period - phase))
    )


def _is_edge_gap_implausible(gap: float, duration: float, other_gaps: Sequence[float]) -> bool:
    """Returns whether `gap`, after a frame with the declared `duration`, cannot be a pause."""
    min_gap = _MIN_DECLARED_EDGE_GAP_SECONDS if duration > gap / 2 else MIN_EDGE_GAP_SECONDS
    longest_gap = max(other_gaps, default=0)
    return longest_gap > 0 and gap > max(min_gap, _MIN_EDGE_GAP_RATIO * longest_gap)


def select_time_range[Item](
    frames: Iterable[Timed[Item]], start: float, end: float
) -> Iterator[Timed[Item]]:
    """Yields the frames that are displayed in a time range, with their intervals clipped to it.

    Args:
        frames: Frames that each last until the next one.
        start: The start of the range, in seconds. At 0, frames with negative times are included.
        end: The exclusive end of the range, in seconds. May be infinite.
    """
    for time, duration, item in frames:
        end_time = time + duration
        if time >= end - _EPSILON_SECONDS:
            return
        if not start or time >= start - _EPSILON_SECONDS:
            yield Timed(time, min(duration, end - time), item)
        elif end_time - start > min(MIN_OVERLAP_SECONDS, (end - start) / 2):
            yield Timed(start, min(end_time, end) - start, item)
        if end_time >= end - _EPSILON_SECONDS:
            return
