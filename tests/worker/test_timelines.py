"""Examples of each rule of the windows. `Timeline` explains the notation."""

import pytest

from mfi_worker.model.errors import UsageError
from tests.worker.timeline import Timeline, format_baskets, get_window_info

TUMBLING = {"window": "10s", "slide": "10s", "grace": "0s"}


def get_sequences(timeline):
    return [(result.key, result.sequence) for result in timeline.results]


def test_a_count_window_fills_and_then_slides():
    timeline = Timeline(window=5, slide=2)
    assert timeline.send_records("a - c") == ["~- a"]
    assert timeline.send_records("d e f g h") == ["~- a c d", "- c d e f", "d e f g h"]
    assert timeline.results[-1].offsets == {0: (3, 8)}


def test_max_wait_fires_one_early_result_and_keeps_the_slide_alignment():
    timeline = Timeline(window=4, slide=4)
    assert timeline.send_records("a") + timeline.advance_clock(4) + timeline.send_records("b") == []
    assert timeline.advance_clock(1) == ["~a b"]
    assert timeline.advance_clock(60) == []
    assert timeline.send_records("c d") == ["a b c d"]
    assert timeline.advance_clock(60) == []


def test_a_landmark_keeps_all_baskets():
    timeline = Timeline(window="landmark", slide=2)
    assert timeline.send_records("ab@7 ab@3 c@5") == ["ab ab"]
    assert timeline.advance_clock(5) == ["~ab ab c"]
    assert timeline.results[-1][3:] == ([(("a", "b"), 2)], False, 3000, 7000, {0: (0, 3)})


def test_time_windows_are_half_open():
    timeline = Timeline(**TUMBLING)
    assert timeline.send_records("a@0 b@9.999") == []
    assert timeline.send_records("c@10 d@20") == ["[0,10) a b", "[10,20) c"]


def test_window_starts_are_aligned_when_the_size_is_not_a_multiple_of_the_slide():
    timeline = Timeline(window="10s", slide="4s", grace="0s")
    assert timeline.send_records("a@9 b@13 c@18") == ["[0,10) a", "[4,14) a b", "[8,18) a b"]


def test_the_grace_period_keeps_a_window_open():
    timeline = Timeline(**TUMBLING | {"grace": "5s"})
    assert timeline.send_records("a@1 b@14.999 c@2") == []
    assert timeline.send_records("d@15 e@3") == ["[0,10) a c"]
    assert timeline.format_rejections() == ["e late"]


def test_a_late_basket_joins_every_later_window_that_covers_it():
    timeline = Timeline(window="15s", slide="5s", grace="0s")
    assert timeline.send_records("a@12 b@15") == ["[0,15) a"]
    assert timeline.send_records("c@11 d@4 e@30") == ["[5,20) a b c", "[10,25) a b c", "[15,30) b"]
    assert timeline.format_rejections() == ["d late"]


def test_a_gap_in_event_time_fires_one_empty_result():
    timeline = Timeline(**TUMBLING)
    assert timeline.send_records("a@1 b@100000") == ["[0,10) a", "[10,20)"]
    assert timeline.send_records("c@100010") == ["[100000,100010) b"]


def test_an_early_result_closes_no_window():
    timeline = Timeline(**TUMBLING | {"grace": "5s"})
    timeline.send_records("a@8 b@11")
    assert timeline.advance_clock(5) == ["~[0,10) a", "~[10,20) b"]
    assert timeline.advance_clock(3600) == []
    assert timeline.send_records("c@9 d@15") == ["[0,10) a c"]
    assert timeline.finish_input() == ["~[10,20) b d"]


def test_an_expired_key_frees_capacity_and_keeps_its_sequence():
    timeline = Timeline(window=2, slide=1, window_by="k", max_keys=1, key_expiry="1m")
    assert timeline.send_records("x:a y:b") == ["~x:a"]
    timeline.advance_clock(60)
    assert timeline.last_batch_result.expired_keys == ["x"]
    assert timeline.send_records("y:c x:d") + timeline.advance_clock(60) + timeline.send_records(
        "x:e"
    ) == ["~y:c", "~x:e"]
    assert get_sequences(timeline) == [("x", 1), ("y", 1), ("x", 2)]
    assert timeline.format_rejections() == ["b too_many_keys", "d too_many_keys"]


def test_a_key_gets_its_last_result_before_it_expires():
    timeline = Timeline(window=9, slide=9, window_by="k", key_expiry="1s")
    assert timeline.send_records("x:a") + timeline.advance_clock(1) == ["~x:a"]


def test_an_expired_key_leaves_only_its_sequence_numbers():
    timeline = Timeline(window=9, slide=9, window_by="k", key_expiry="1s", max_wait="off")
    assert timeline.send_records("x:a") + timeline.advance_clock(1) == []
    timeline.apply_batch(1000, remined_keys=[("x", 1)])
    snapshot = timeline.pipeline.take_snapshot()
    assert snapshot.keys == []
    assert snapshot.unreported_keys == []
    assert snapshot.evicted_sequences == {"x": (0, 1)}


def test_keys_past_max_keys_advance_stream_time():
    timeline = Timeline(**TUMBLING, window_by="k", max_keys=1)
    assert timeline.send_records("x:a@1 y:b@12 y:c@21 y:d@30") == [
        "x:[0,10) a",
        "x:[10,20)",
        "y:[20,30) c",
    ]
    assert timeline.format_rejections() == ["b too_many_keys"]


def test_keys_past_max_keys_advance_stream_time_with_sessions():
    timeline = Timeline(**TUMBLING, window_by="k", max_keys=1, basket_by="id", basket_gap="2s")
    assert timeline.send_records("x:a@1#1 y:b@22#2") == ["x:[0,10) a", "x:[10,20)"]
    assert timeline.send_records("y:c@23#2") + timeline.finish_input() == ["~y:[20,30) c"]


def test_a_key_that_returns_within_a_micro_batch_has_not_expired():
    """Otherwise the changes topic would get tombstones for its newest itemsets."""
    timeline = Timeline(**TUMBLING, window_by="k")
    timeline.send_records("x:a@1 y:a@1 x:b@25 x:c@30")
    assert timeline.last_batch_result.expired_keys == ["y"]


def test_a_time_window_does_not_expire_in_processing_time():
    timeline = Timeline(window="10s", slide="5s", grace="0s", window_by="k", key_expiry="1m")
    timeline.send_records("x:a@7")
    timeline.advance_clock(600)
    assert timeline.send_records("y:b@20") == ["x:[0,10) a", "x:[5,15) a", "x:[10,20)"]


def test_the_gap_closes_a_session_in_stream_time_or_on_an_idle_input():
    timeline = Timeline(window=9, slide=1, basket_by="id", basket_gap="10s")
    assert timeline.send_records("a@0#1 b@1#2 c@9#1") == []
    assert timeline.send_records("d@11#2") == ["~b"]
    assert timeline.advance_clock(7) == []
    assert timeline.advance_clock(10) == ["~ac b", "~ac b d"]


def test_a_bucket_closes_after_the_grace_period():
    timeline = Timeline(window=9, slide=1, basket_every="1m")
    assert timeline.send_records("a@1 b@64 c@59 d@65 e@59") == ["~ac"]
    assert timeline.format_rejections() == ["e late"]
    assert timeline.advance_clock(60) == ["~ac bd"]


def test_a_shorter_gap_applies_to_the_open_sessions():
    timeline = Timeline(window=9, slide=1, basket_by="id", basket_gap="1h")
    timeline.send_records("a@0#1")
    timeline.restart_task(basket_gap="10s")
    assert timeline.send_records("b@1#1 c@11#2") == ["~ab"]


def test_a_count_window_may_shrink_grow_and_change_its_slide():
    timeline = Timeline(window=4, slide=4)
    timeline.send_records("a b c d e")
    timeline.restart_task(window=2, slide=2)
    assert timeline.send_records("f") == ["e f"]
    timeline.restart_task(window=5, slide=1)
    assert timeline.send_records("g h i j") == ["~e f g", "~e f g h", "e f g h i", "f g h i j"]
    assert [sequence for _, sequence in get_sequences(timeline)] == [1, 2, 3, 4, 5, 6]


def test_after_a_change_of_slide_the_open_window_keeps_its_end():
    timeline = Timeline(**TUMBLING)
    timeline.send_records("a@1 b@9")
    timeline.restart_task(slide="4s")
    assert timeline.send_records("c@14") == ["[0,10) a b", "[4,14) b"]


def test_an_incompatible_setting_is_rejected_by_name():
    timeline = Timeline(window=4)
    timeline.send_records("a")
    with pytest.raises(UsageError, match=r"--window was a count and is now 1m.*mfi reset"):
        timeline.restart_task(window="1m")


def test_a_remine_of_a_time_window_is_full_once_the_window_has_closed():
    timeline = Timeline(**TUMBLING)

    def describe_remine():
        firing, window = timeline.pipeline.keyed_states.get(None).get_remine_input()
        baskets = format_baskets(firing.contents.read_batches())
        return baskets, firing.is_full, get_window_info(firing).start_ms, window is not None

    timeline.send_records("a@1 b@12")
    assert describe_remine() == (["a"], True, 0, True)
    timeline.advance_clock(5)
    assert describe_remine() == (["b"], False, 10_000, True)


def test_only_the_record_that_would_exceed_the_item_limit_is_rejected(monkeypatch):
    monkeypatch.setattr("mfi_worker.stream.sessions.MAX_BASKET_ITEMS", 3)
    timeline = Timeline(window=9, slide=1, basket_by="id", basket_gap="10s")
    assert timeline.send_records("a@0#1") + timeline.send_records("b@1#1 cd@2#1 e@3#1 f@99#2") == [
        "~abe"
    ]
    assert timeline.format_rejections() == ["cd too_large"]


def test_a_record_of_a_closed_session_is_late_and_a_later_one_opens_a_new_session():
    timeline = Timeline(window=9, slide=1, basket_by="id", basket_gap="10s")
    assert timeline.send_records("a@0#1 b@10#2 c@9#1 d@10#1") + timeline.advance_clock(10) == [
        "~a",
        "~a b",
        "~a b d",
    ]
    assert timeline.format_rejections() == ["c late"]


def test_a_record_older_than_the_remembered_sessions_is_late(monkeypatch):
    monkeypatch.setattr("mfi_worker.stream.sessions.MIN_GENERATION_SIZE", 1)
    timeline = Timeline(window=9, slide=9, basket_by="id", basket_gap="10s")
    timeline.send_records("a@0#1 a@20#2 a@40#3 a@60#4 b@1#1 c@55#5")
    assert timeline.format_rejections() == ["b late"]
