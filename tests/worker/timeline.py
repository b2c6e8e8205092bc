"""Drives a pipeline with explicit micro-batches, and stores its state as the worker does."""

from typing import NamedTuple

import numpy as np

from mfi_core import Baskets, mine_maximal, project
from mfi_worker.config import Settings
from mfi_worker.config.pipeline import build_pipeline_config
from mfi_worker.mining.batch_mining import build_header
from mfi_worker.mining.indexes import FPTreeCache
from mfi_worker.model.records import OFFSET_BITS, UNLIMITED, EncodedColumn, RecordBatch
from mfi_worker.state.changelog import Changelog
from mfi_worker.state.replay import restore_state
from mfi_worker.state.schema import AppliedBatch, TaskStart, encode_entry
from mfi_worker.stream.micro_batch import MicroBatch
from mfi_worker.stream.pipeline import Pipeline
from mfi_worker.stream.triggers import TriggerPolicy
from tests.support import oracle

MIN_COUNT = 2


class Record(NamedTuple):
    """An input record. The stored samples hold its fields in this order."""

    items: str
    """One character for each item."""
    timestamp_ms: int = 0
    key: str | None = None
    session_id: str | None = None
    partition: int = 0
    offset: int = 0

    @property
    def position(self):
        return self.partition << OFFSET_BITS | self.offset


class WindowResult(NamedTuple):
    """A fired window and its maximal itemsets. The samples hold its fields in this order."""

    key: str | None
    sequence: int
    baskets: list[str]
    itemsets: list
    is_full: bool
    start_ms: int | None
    end_ms: int | None
    offsets: dict


def build_records(records):
    """Returns a `RecordBatch` of one or more `Record`s."""
    keys = [record.key for record in records]
    session_ids = [record.session_id for record in records]
    return RecordBatch.from_baskets(
        Baskets.of([list(record.items) for record in records]),
        np.array([record.timestamp_ms for record in records], np.int64),
        np.array([record.position for record in records], np.int64),
        EncodedColumn.from_strings(keys) if keys[0] else None,
        EncodedColumn.from_strings(session_ids) if session_ids[0] else None,
    )


def build_micro_batch(pipeline, settings, clock_ms, records=(), **fields):
    """Returns a micro-batch with no watermark and no current view, and with `fields` set."""
    triggers = TriggerPolicy(pipeline, settings.max_wait, settings.key_expiry)
    timer_batch = triggers.build_timer_batch(clock_ms)
    return MicroBatch(
        clock_ms,
        build_records(records) if records else None,
        early_trigger_cutoff_ms=timer_batch.early_trigger_cutoff_ms,
        key_ttl_cutoff_ms=timer_batch.key_ttl_cutoff_ms,
        **fields,
    )


def format_baskets(batches):
    """Returns the sorted baskets of all `batches`, each as a string of its sorted items."""
    return sorted("".join(sorted(basket)) for batch in batches for basket in batch)


def get_window_info(firing):
    return build_header("window", firing).window


def mine_firings(firings, trees):
    """Returns a `WindowResult` for each firing. A window is mined from its tree if it has one."""
    results = []
    for firing in firings:
        contents = firing.contents
        window = get_window_info(firing)
        batches = contents.read_batches()
        baskets = format_baskets(batches)
        assert window.basket_count == len(contents) == len(baskets)
        itemsets = []
        if (tree := trees.update_tree(contents, MIN_COUNT)) is not None:
            itemsets = mine_maximal(tree.snapshot(MIN_COUNT))
        elif baskets:
            itemsets = mine_maximal(project(Baskets.concat(batches), MIN_COUNT))
        results.append(
            WindowResult(
                firing.key,
                firing.sequence,
                baskets,
                oracle.get_itemset_counts(itemsets),
                window.is_full,
                window.start_ms,
                window.end_ms,
                window.offsets,
            )
        )
    return results


class StateTopic:
    """A fully compacted state topic of one task. Each method that writes is one transaction."""

    def __init__(self, max_record_bytes=150):
        """The default of `max_record_bytes` splits nearly every entry into several parts."""
        self.changelog = Changelog(0)
        self.records = {}
        self._max_record_bytes = max_record_bytes

    def append_entries(self, *entries):
        self.append_payloads(list(map(encode_entry, entries)))

    def append_payloads(self, payloads):
        self.commit_records(self.changelog.write_entries(payloads, self._max_record_bytes))

    def begin_snapshot(self, *entries):
        self.changelog.begin_snapshot(list(map(encode_entry, entries)), self._max_record_bytes)

    def upload_parts(self, max_bytes=UNLIMITED):
        self.commit_records(self.changelog.write_snapshot_parts(max_bytes))

    def write_snapshot(self, *entries):
        self.begin_snapshot(*entries)
        self.upload_parts()

    def commit_records(self, changelog_records):
        """Stores `changelog_records`, followed by the head record."""
        for key, value in [*changelog_records, self.changelog.write_head()]:
            if value is None:
                del self.records[key]
            else:
                self.records[key] = value

    def restore_state(self, settings):
        """Returns the `RestoredState`, with whose changelog any later write continues."""
        config = build_pipeline_config(settings)
        restored = restore_state(0, dict(self.records), config, lambda: None)
        self.changelog = restored.changelog
        return restored


class Timeline:
    """A pipeline with its changelog, and a text notation for its input and output.

    `send_records("ab@3 x:cd@4#7")` sends the items a and b at second 3, and then c and d at second
    4 with the key x and the session id 7. A `-` is an empty basket. Results are returned as
    `x:[0,10) ab cd`, with a leading `~` if the window is not full.
    """

    def __init__(self, **options):
        """`options` are the arguments of `Settings`."""
        self._options = options
        self.settings = Settings(**options)
        self.pipeline = Pipeline(build_pipeline_config(self.settings))
        self.state_topic = StateTopic()
        self.results = []
        self.rejections = []
        """Each rejected `Record` with its reason."""
        self.last_batch_result = None
        self._next_offset = 0
        self._trees = FPTreeCache(self.pipeline.config)
        self.write_snapshot()

    def apply_batch(self, clock_ms, records=(), **fields):
        """Applies and logs one micro-batch with `fields` set. Returns its `WindowResult`s."""
        batch = build_micro_batch(self.pipeline, self.settings, clock_ms, records, **fields)
        batch_result = self.pipeline.apply(batch)
        self.last_batch_result = batch_result
        results = mine_firings(batch_result.firings, self._trees)
        self.state_topic.append_entries(AppliedBatch(batch, batch_result.compute_totals()))
        self.results += results
        reasons = {invalid.position: invalid.reason for invalid in batch_result.invalid_records}
        self.rejections += [
            (record, reasons[record.position]) for record in records if record.position in reasons
        ]
        return results

    def write_snapshot(self):
        self.state_topic.write_snapshot(self.pipeline.take_snapshot())

    def restart_task(self, *, defers_snapshot=False, **changed_options):
        """With `defers_snapshot`, a snapshot that is due is not written, as if still uploading."""
        self._options |= changed_options
        self.settings = Settings(**self._options)
        restored = self.state_topic.restore_state(self.settings)
        pipeline = restored.pipeline
        self.pipeline = pipeline
        self._trees = FPTreeCache(pipeline.config)
        self.state_topic.append_entries(
            TaskStart(
                pipeline.config, pipeline.topic_id, pipeline.offsets, pipeline.initial_invalid_count
            )
        )
        if restored.snapshot_policy.is_due and not defers_snapshot:
            self.write_snapshot()

    def send_records(self, text):
        records = list(map(self._parse_record, text.split()))
        return self._format_results(self.apply_batch(self.pipeline.clock_ms, records))

    def advance_clock(self, seconds):
        """The input is idle that long. The worker would skip the batch unless a timer is due."""
        idle_ms = seconds * 1000
        clock_ms = self.pipeline.clock_ms + idle_ms
        batch = build_micro_batch(self.pipeline, self.settings, clock_ms, idle_advance_ms=idle_ms)
        has_due_timer = self.pipeline.has_due_timer(batch)
        results = self.apply_batch(clock_ms, idle_advance_ms=idle_ms)
        batch_result = self.last_batch_result
        assert has_due_timer or not (
            results or batch_result.expired_keys or batch_result.basket_count
        )
        return self._format_results(results)

    def finish_input(self):
        firings = self.pipeline.finish_input().firings
        return self._format_results(mine_firings(firings, self._trees))

    def format_rejections(self):
        return [f"{record.items} {reason}" for record, reason in self.rejections]

    def _parse_record(self, token):
        token, _, session_id = token.partition("#")
        token, _, seconds = token.partition("@")
        key, _, items = token.rpartition(":")
        offset = self._next_offset
        self._next_offset += 1
        timestamp_ms = round(float(seconds or 0) * 1000)
        return Record(items.strip("-"), timestamp_ms, key or None, session_id or None, 0, offset)

    def _format_results(self, results):
        return list(map(self._format_result, results))

    def _format_result(self, result):
        prefix = "" if result.is_full else "~"
        if result.key:
            prefix += f"{result.key}:"
        if self.pipeline.config.unit == "ms":
            prefix += f"[{result.start_ms / 1000:g},{result.end_ms / 1000:g}) "
        return (prefix + " ".join(basket or "-" for basket in result.baskets)).strip()
