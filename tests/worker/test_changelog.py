"""The changelog's records: snapshot uploads that are finished, abandoned or interrupted."""

import random
import struct
import zlib

import pytest

from mfi_worker.model.errors import CorruptStateError
from mfi_worker.state.changelog import Changelog, SnapshotPolicy
from tests.worker.timeline import StateTopic

PART_BYTES = 10


def read_changelog(records):
    """Returns a restored changelog, its payloads, and the records that it did not read."""
    changelog = Changelog(0)
    unread_records = dict(records)
    payloads = [entry.payload for entry in changelog.read_entries(unread_records)]
    return changelog, payloads, unread_records


def generate_payloads(rng):
    sizes = rng.choices([1, PART_BYTES, PART_BYTES + 1, 5 * PART_BYTES], k=rng.randint(1, 3))
    return list(map(rng.randbytes, sizes))


def create_topic(snapshot_payloads):
    state_topic = StateTopic(PART_BYTES)
    state_topic.changelog.begin_snapshot(snapshot_payloads, PART_BYTES)
    state_topic.upload_parts()
    return state_topic


@pytest.mark.parametrize("seed", range(10))
def test_every_commit_leaves_the_last_finished_snapshot_and_its_journal(seed):
    rng = random.Random(seed)
    expected_payloads = generate_payloads(rng)
    state_topic = create_topic(expected_payloads)
    # What the changelog will hold if the upload finishes. None without an upload.
    uploading_payloads = None
    outcomes = set()
    for _ in range(200):
        [operation] = rng.choices(["append", "begin", "upload", "restart"], [5, 2, 8, 1])
        changelog = state_topic.changelog
        is_finished = False
        if operation == "append":
            payloads = generate_payloads(rng)
            state_topic.append_payloads(payloads)
            expected_payloads = expected_payloads + payloads
            if uploading_payloads:
                uploading_payloads = uploading_payloads + payloads
        elif operation == "begin":
            if uploading_payloads:
                outcomes.add("abandoned")
            uploading_payloads = generate_payloads(rng)
            changelog.begin_snapshot(uploading_payloads, PART_BYTES)
        elif operation == "upload" and uploading_payloads:
            state_topic.upload_parts(rng.choice([0, 2 * PART_BYTES]))
            if is_finished := not changelog.is_uploading:
                outcomes.add("finished")
                expected_payloads = uploading_payloads
                uploading_payloads = None
        elif operation == "restart":
            if uploading_payloads:
                outcomes.add("interrupted")
                # The transaction of these parts is aborted.
                list(changelog.write_snapshot_parts(rng.choice([0, 100 * PART_BYTES])))
            state_topic.changelog, _, _ = read_changelog(state_topic.records)
            uploading_payloads = None
        assert state_topic.changelog.is_uploading == bool(uploading_payloads)
        _, payloads, unread_records = read_changelog(state_topic.records)
        assert payloads == expected_payloads
        assert not (is_finished and unread_records), "a replaced record has no tombstone"
    assert outcomes == {"finished", "abandoned", "interrupted"}


@pytest.mark.parametrize(("max_bytes", "part_count"), [(0, 1), (PART_BYTES, 1), (25, 3)])
def test_an_upload_writes_at_least_one_part_and_stops_at_max_bytes(max_bytes, part_count):
    changelog = create_topic([b"old"]).changelog
    changelog.begin_snapshot([bytes(10 * PART_BYTES)], PART_BYTES)
    assert len(list(changelog.write_snapshot_parts(max_bytes))) == part_count
    assert changelog.is_uploading


def test_a_new_changelog_has_no_snapshot():
    changelog, payloads, _ = read_changelog({})
    assert not changelog.has_snapshot
    assert payloads == []
    assert create_topic([b"snapshot"]).changelog.has_snapshot


@pytest.mark.parametrize(
    "serials",
    [
        (0, 0, 0, 0, 0),
        (1, 0, 0, 2, 2),
        (0, 0, 0, 2, 1),
        (0, 0, 0, 1, 2),
        (0, 0, 0, 3, 3),
        (0, 0, 0, 2, 1 << 60),
        ((1 << 64) - 1, (1 << 64) - 1, 0, 2, 2),
    ],
    ids=[
        "empty",
        "reversed journal",
        "upload before snapshot",
        "truncated entry",
        "missing part",
        "huge upload",
        "huge serial",
    ],
)
def test_a_head_with_invalid_serials_is_rejected(serials):
    def build_records(serials):
        body = b"\1" + struct.pack("<5Q", *serials)
        head = b"MFI\3" + struct.pack("<I", zlib.crc32(b"0/head" + body)) + body
        return create_topic([bytes(2 * PART_BYTES)]).records | {b"0/head": head}

    read_changelog(build_records((0, 0, 0, 2, 2)))
    with pytest.raises(CorruptStateError):
        read_changelog(build_records(serials))


@pytest.mark.parametrize(
    ("snapshot_bytes", "entry_bytes", "expected_entry_count"),
    [(100, 1 << 18, 4), (3 << 20, 1 << 18, 12), (100, 1, 128)],
    ids=["small snapshot", "large snapshot", "small entries"],
)
def test_a_snapshot_is_due_once_the_journal_outgrows_the_last(
    snapshot_bytes, entry_bytes, expected_entry_count
):
    policy = SnapshotPolicy()
    policy.record_snapshot(snapshot_bytes)
    for _ in range(expected_entry_count):
        assert not policy.is_due
        policy.record_entry(entry_bytes)
    assert policy.is_due
