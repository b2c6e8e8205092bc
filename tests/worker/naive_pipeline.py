"""A reference model of docs/windows.md. It processes one record at a time, and evicts nothing."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from tests.support import oracle
from tests.worker.timeline import MIN_COUNT, WindowResult


@dataclass
class Basket:
    key: str | None
    records: list
    timestamp_ms: int
    deadline_ms: int = 0
    """For an open session: the stream time at which it closes."""
    unreported_since_ms: int | None = None
    """The clock at its arrival, or None once it has been in a result."""

    def format_items(self):
        return "".join(sorted({item for record in self.records for item in record.items}))


class NaivePipeline:
    def __init__(self, settings):
        self.results = []
        self.rejections = []
        self._settings = settings
        self._unit = settings.effective_window.unit
        self._size = settings.effective_window.amount
        self._slide = settings.effective_slide.amount
        self._has_sessions = settings.basket_by or settings.basket_every
        self._baskets_by_key = defaultdict(list)
        self._sequences = Counter()
        self._last_seen_ms = {}
        """For each key that counts towards `--max-keys`."""
        self._nonempty_keys = set()
        """The keys whose last closed time window held a basket."""
        self._open_sessions = {}
        self._closed_sessions = {}
        self._clock_ms = 0
        self._session_time_ms = None
        self._stream_time_ms = None

    def apply_batch(self, clock_ms, records=(), idle_advance_ms=0):
        settings = self._settings
        self._clock_ms = clock_ms
        for record in records:
            if reason := self._process_record(record):
                self.rejections.append((record, reason))
        if idle_advance_ms and self._open_sessions:
            self._close_sessions(self._session_time_ms + idle_advance_ms)
        if settings.max_wait is not None:
            self._emit_early_results(clock_ms - settings.max_wait)
        for key, last_seen_ms in list(self._last_seen_ms.items()):
            if key and self._unit != "ms" and last_seen_ms + settings.key_expiry <= clock_ms:
                del self._last_seen_ms[key]
                self._baskets_by_key.pop(key, None)

    def _process_record(self, record):
        """Returns the reason for which `record` is rejected, or None."""
        if self._unit == "ms":
            times = record.timestamp_ms, self._session_time_ms, self._stream_time_ms
            stream_time_ms = max(time_ms for time_ms in times if time_ms is not None)
            if not self._list_open_ends(record.timestamp_ms, stream_time_ms):
                return "late"
            if not self._has_sessions:
                self._advance_time(record.timestamp_ms)
        is_new_key = record.key not in self._last_seen_ms
        if is_new_key and len(self._last_seen_ms) >= self._settings.max_keys:
            return "too_many_keys"
        self._last_seen_ms[record.key] = self._clock_ms
        if self._has_sessions:
            return self._add_to_session(record)
        self._add_basket(Basket(record.key, [record], record.timestamp_ms))
        return None

    def _add_to_session(self, record):
        """Returns the reason for which `record` is rejected, or None."""
        settings = self._settings
        if self._session_time_ms is None or record.timestamp_ms > self._session_time_ms:
            self._session_time_ms = record.timestamp_ms
        self._close_sessions(self._session_time_ms)
        if bucket_ms := settings.basket_every:
            bucket = record.timestamp_ms // bucket_ms * bucket_ms
            deadline_ms = bucket + bucket_ms + settings.grace
        else:
            bucket = None
            deadline_ms = self._session_time_ms + settings.basket_gap
        name = record.key, record.session_id, bucket
        is_open = name in self._open_sessions
        if not is_open and deadline_ms <= self._session_time_ms:
            return "late"
        if name in self._closed_sessions and self._is_in_closed_session(record, name):
            return "late"
        if not is_open and len(self._open_sessions) >= settings.max_open_baskets:
            return "too_many_keys"
        records = [*self._open_sessions.pop(name).records, record] if is_open else [record]
        timestamp_ms = bucket if bucket_ms else max(member.timestamp_ms for member in records)
        self._open_sessions[name] = Basket(record.key, records, timestamp_ms, deadline_ms)
        return None

    def _is_in_closed_session(self, record, name):
        gap_ms = self._settings.basket_gap
        if not gap_ms:
            return True
        timestamps = [member.timestamp_ms for member in self._closed_sessions[name]]
        return min(timestamps) - gap_ms < record.timestamp_ms < max(timestamps) + gap_ms

    def _close_sessions(self, until_ms):
        sessions = sorted(self._open_sessions.items(), key=lambda entry: entry[1].deadline_ms)
        for name, basket in sessions:
            if basket.deadline_ms <= until_ms:
                self._closed_sessions[name] = basket.records
                self._add_basket(self._open_sessions.pop(name))

    def _add_basket(self, basket):
        if self._unit == "ms":
            self._advance_time(basket.timestamp_ms)
            while not self._list_open_ends(basket.timestamp_ms, self._stream_time_ms):
                basket.timestamp_ms += 1
        basket.unreported_since_ms = self._clock_ms
        self._last_seen_ms[basket.key] = self._clock_ms
        self._baskets_by_key[basket.key].append(basket)
        if self._unit != "ms" and len(self._baskets_by_key[basket.key]) % self._slide == 0:
            self._emit_count_result(basket.key, is_early=False)

    def _emit_count_result(self, key, is_early):
        baskets = self._baskets_by_key[key]
        if self._unit == "landmark":
            is_full = not is_early
        else:
            baskets = baskets[-self._size :]
            is_full = len(baskets) == self._size
        timestamps = [basket.timestamp_ms for basket in baskets]
        self._emit_result(key, baskets, is_full, min(timestamps), max(timestamps))

    def _list_ends(self, after_ms, until_ms):
        """Returns the ends of time windows in the interval `(after_ms, until_ms]`."""
        candidates = range(after_ms + 1, until_ms + 1)
        return [end_ms for end_ms in candidates if (end_ms - self._size) % self._slide == 0]

    def _list_open_ends(self, timestamp_ms, stream_time_ms):
        """Returns the ends of the windows that cover `timestamp_ms` and are still open."""
        after_ms = max(timestamp_ms, stream_time_ms - self._settings.grace)
        return self._list_ends(after_ms, timestamp_ms + self._size)

    def _select_window(self, key, end_ms):
        baskets = self._baskets_by_key[key]
        return [basket for basket in baskets if end_ms - self._size <= basket.timestamp_ms < end_ms]

    def _advance_time(self, timestamp_ms):
        previous_ms = timestamp_ms if self._stream_time_ms is None else self._stream_time_ms
        self._stream_time_ms = max(previous_ms, timestamp_ms)
        grace_ms = self._settings.grace
        for end_ms in self._list_ends(previous_ms - grace_ms, timestamp_ms - grace_ms):
            for key in list(self._baskets_by_key):
                if baskets := self._select_window(key, end_ms):
                    self._nonempty_keys.add(key)
                elif key in self._nonempty_keys:
                    self._nonempty_keys.remove(key)
                    if all(basket.timestamp_ms < end_ms for basket in self._baskets_by_key[key]):
                        del self._last_seen_ms[key]
                else:
                    continue
                self._emit_result(key, baskets, True, end_ms - self._size, end_ms)

    def _emit_early_results(self, cutoff_ms):
        unreported_by_key = {
            key: [basket for basket in baskets if basket.unreported_since_ms is not None]
            for key, baskets in self._baskets_by_key.items()
        }
        overdue_keys = [
            key
            for key, baskets in unreported_by_key.items()
            if any(basket.unreported_since_ms <= cutoff_ms for basket in baskets)
        ]
        if self._unit != "ms":
            for key in overdue_keys:
                self._emit_count_result(key, is_early=True)
        elif overdue_keys:
            for key, baskets in unreported_by_key.items():
                self._emit_covering_windows(key, baskets)

    def _emit_covering_windows(self, key, baskets):
        ends = []
        for timestamp_ms in sorted((basket.timestamp_ms for basket in baskets), reverse=True):
            if not ends or timestamp_ms < ends[-1] - self._size:
                ends.append(self._list_open_ends(timestamp_ms, self._stream_time_ms)[0])
        for end_ms in reversed(ends):
            window = self._select_window(key, end_ms)
            self._emit_result(key, window, False, end_ms - self._size, end_ms)

    def _emit_result(self, key, baskets, is_full, start_ms, end_ms):
        self._sequences[key] += 1
        offsets_by_partition = defaultdict(list)
        for basket in baskets:
            basket.unreported_since_ms = None
            for record in basket.records:
                offsets_by_partition[record.partition].append(record.offset)
        offset_ranges = {
            partition: (min(offsets), max(offsets) + 1)
            for partition, offsets in offsets_by_partition.items()
        }
        basket_strings = sorted(basket.format_items() for basket in baskets)
        self.results.append(
            WindowResult(
                key,
                self._sequences[key],
                basket_strings,
                oracle.mine_maximal(basket_strings, MIN_COUNT),
                is_full,
                start_ms,
                end_ms,
                offset_ranges,
            )
        )
