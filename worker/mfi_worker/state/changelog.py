"""A task's changelog, as records of the compacted state topic.

The changelog is a snapshot followed by a journal of entries. Each is split into parts, whose keys
are `<task>/s<serial>` for a snapshot and `<task>/<serial>` for the journal. The record
`<task>/head` names the serials in force, so that a missing part is detected.

A new snapshot is uploaded over any number of transactions, while the journal of the old one goes
on. Only the transaction that writes its last part switches the head to it.
"""

import struct
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import NamedTuple

from mfi_worker.model.errors import CorruptStateError, FatalError
from mfi_worker.state.schema import FORMAT_VERSION

_MAGIC = b"MFI"
_HEADER = struct.Struct("<3sBI")
"""The magic, the format version, and a CRC-32 of the key and the rest of the value."""
_HEAD = struct.Struct("<5Q")
_LEGACY_HEAD = struct.Struct("<2Q")
"""Before format 3, the snapshot was the first entry of the journal."""
_MAX_SERIAL = 1 << 62
_JOURNAL_PREFIX = b""
_SNAPSHOT_PREFIX = b"s"
MAX_SNAPSHOT_PART_BYTES = 256 << 10

_MIN_JOURNAL_BYTES = 1 << 20
_MIN_ENTRY_BYTES = 8 << 10
"""Replaying an entry takes time however small it is, so it counts as at least this."""


class ChangelogRecord(NamedTuple):
    key: bytes
    value: bytes | None
    """None is a tombstone."""


class StoredEntry(NamedTuple):
    format_version: int
    payload: bytes


@dataclass
class _Head:
    """Half-open ranges of serials."""

    journal_start: int = 0
    journal_end: int = 0
    snapshot_start: int = 0
    snapshot_end: int = 0
    upload_end: int = 0
    """The end of the parts of unfinished snapshots, which start at `snapshot_end`. Each upload
    overwrites those of the one before, so that restarts do not pile them up."""


class _Upload(NamedTuple):
    """A snapshot that is not in force yet."""

    parts: deque[tuple[bool, memoryview]]
    """The parts left to write, each with whether it ends an entry."""
    snapshot_end: int
    """The serial after its last part."""
    journal_start: int
    """The serial of the first entry that follows the snapshot."""


class Changelog:
    """Each `write_` method changes the position in memory. If its records are not committed, the
    changelog must be read again.
    """

    def __init__(self, task_id: int) -> None:
        self._prefix = b"%d/" % task_id
        self.head_key = self._prefix + b"head"
        self._head = _Head()
        self._upload: _Upload | None = None

    @property
    def is_uploading(self) -> bool:
        return self._upload is not None

    @property
    def has_snapshot(self) -> bool:
        """False for a new task, whose first snapshot must be uploaded in one transaction."""
        head = self._head
        return head.snapshot_start < head.snapshot_end or head.journal_start < head.journal_end

    def write_entries(
        self, payloads: list[bytes], max_record_bytes: int
    ) -> Iterator[ChangelogRecord]:
        """Yields the records that append entries to the journal."""
        for is_last, part in _split_entries(payloads, max_record_bytes):
            yield self._build_record(b"%d" % self._head.journal_end, is_last, part)
            self._head.journal_end += 1

    def begin_snapshot(self, payloads: list[bytes], max_record_bytes: int) -> None:
        """`payloads` are the state after the entries so far. An unfinished upload is abandoned."""
        parts = deque(_split_entries(payloads, min(max_record_bytes, MAX_SNAPSHOT_PART_BYTES)))
        self._upload = _Upload(parts, self._head.snapshot_end + len(parts), self._head.journal_end)

    def write_snapshot_parts(self, max_bytes: int) -> Iterator[ChangelogRecord]:
        """Yields the next parts of the upload, at least one and about `max_bytes` in all.

        After the last part, it yields tombstones for everything that the snapshot replaces.
        """
        upload = self._upload
        assert upload is not None
        head = self._head
        while True:
            serial = upload.snapshot_end - len(upload.parts)
            is_last, part = upload.parts.popleft()
            yield self._build_record(b"%b%d" % (_SNAPSHOT_PREFIX, serial), is_last, part)
            head.upload_end = max(head.upload_end, serial + 1)
            max_bytes -= len(part)
            if not upload.parts:
                break
            if max_bytes <= 0:
                return
        self._upload = None
        self._head = _Head(
            journal_start=upload.journal_start,
            journal_end=head.journal_end,
            snapshot_start=head.snapshot_end,
            snapshot_end=upload.snapshot_end,
            upload_end=upload.snapshot_end,
        )
        for prefix, serials in (
            (_SNAPSHOT_PREFIX, range(head.snapshot_start, head.snapshot_end)),
            (_SNAPSHOT_PREFIX, range(upload.snapshot_end, head.upload_end)),
            (_JOURNAL_PREFIX, range(head.journal_start, upload.journal_start)),
        ):
            for serial in serials:
                yield ChangelogRecord(b"%b%b%d" % (self._prefix, prefix, serial), None)

    def write_head(self) -> ChangelogRecord:
        """Every transaction that writes other records must end with this one."""
        return self._build_record(b"head", True, memoryview(_HEAD.pack(*astuple(self._head))))

    def read_entries(self, records: dict[bytes, bytes]) -> Iterator[StoredEntry]:
        """Yields the entries in force. `records` has each key's latest value, and is consumed."""
        if not records:
            return
        version, _, content = self._pop_record(records, b"head")
        head_format = _HEAD if version >= 3 else _LEGACY_HEAD
        if len(content) != head_format.size:
            raise CorruptStateError(f"its head record has {len(content)} bytes")
        self._head = head = _Head(*head_format.unpack(content))
        is_valid = (
            head.snapshot_start <= head.snapshot_end <= head.upload_end
            and head.upload_end <= head.snapshot_end + len(records)
            and head.journal_start <= head.journal_end
            and max(astuple(head)) < _MAX_SERIAL
        )
        if not (is_valid and self.has_snapshot):
            raise CorruptStateError("its head record names no valid range of records")
        snapshot_serials = range(head.snapshot_start, head.snapshot_end)
        yield from self._join_parts(records, _SNAPSHOT_PREFIX, snapshot_serials)
        journal_serials = range(head.journal_start, head.journal_end)
        yield from self._join_parts(records, _JOURNAL_PREFIX, journal_serials)

    def _join_parts(
        self, records: dict[bytes, bytes], prefix: bytes, serials: range
    ) -> Iterator[StoredEntry]:
        parts = []
        versions = set()
        for serial in serials:
            version, is_last, part = self._pop_record(records, b"%b%d" % (prefix, serial))
            parts.append(part)
            versions.add(version)
            if len(versions) > 1:
                raise CorruptStateError("the parts of one entry are in different formats")
            if is_last:
                entry = StoredEntry(versions.pop(), b"".join(parts))
                parts.clear()
                yield entry
        if parts:
            raise CorruptStateError("its last entry is cut short")

    def _build_record(self, name: bytes, is_last: bool, part: memoryview) -> ChangelogRecord:
        key = self._prefix + name
        flag = bytes([is_last])
        checksum = zlib.crc32(part, zlib.crc32(key + flag))
        return ChangelogRecord(
            key, b"".join((_HEADER.pack(_MAGIC, FORMAT_VERSION, checksum), flag, part))
        )

    def _pop_record(self, records: dict[bytes, bytes], name: bytes) -> tuple[int, bool, memoryview]:
        """Returns a record's format version, whether it ends an entry, and its part."""
        key = self._prefix + name
        value = records.pop(key, None)
        if value is None:
            raise CorruptStateError(f"the record {key.decode()} is missing")
        if len(value) <= _HEADER.size or not value.startswith(_MAGIC):
            raise CorruptStateError(f"the record {key.decode()} was not written by mfi")
        _, version, checksum = _HEADER.unpack_from(value)
        if version > FORMAT_VERSION:
            raise FatalError(
                f"The state topic is in format {version}, from a newer version of mfi; this one "
                f"reads up to format {FORMAT_VERSION}. Run the newer one, or `mfi reset` to "
                "discard it."
            )
        body = memoryview(value)[_HEADER.size :]
        if version < 1 or checksum != zlib.crc32(body, zlib.crc32(key)):
            raise CorruptStateError(f"the record {key.decode()} fails its checksum")
        return version, bool(body[0]), body[1:]


class SnapshotPolicy:
    """A new snapshot is due once the journal has outgrown the last one."""

    def __init__(self) -> None:
        self._remaining_bytes = 0

    @property
    def is_due(self) -> bool:
        return self._remaining_bytes <= 0

    def force_snapshot(self) -> None:
        self._remaining_bytes = 0

    def record_snapshot(self, size: int) -> None:
        self._remaining_bytes = max(size, _MIN_JOURNAL_BYTES)

    def record_entry(self, size: int) -> None:
        self._remaining_bytes -= max(size, _MIN_ENTRY_BYTES)


def _split_entries(payloads: list[bytes], max_part_bytes: int) -> Iterator[tuple[bool, memoryview]]:
    """Yields each part with whether it is the last of its entry."""
    for payload in payloads:
        for start in range(0, len(payload), max_part_bytes):
            end = start + max_part_bytes
            yield end >= len(payload), memoryview(payload)[start:end]
