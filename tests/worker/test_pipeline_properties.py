"""Seeded streams: against the naive model, at any batch size, and across restarts."""

import random

import pytest

from mfi_worker.mining import indexes
from tests.worker.naive_pipeline import NaivePipeline
from tests.worker.random_streams import (
    PARTITION_COUNT,
    describe_remines,
    generate_batches,
    generate_options,
    parametrize_window_kinds,
)
from tests.worker.timeline import Timeline, format_baskets

SEEDS = range(4)


def sort_by_key(results):
    return sorted(results, key=lambda result: result.key or "")


@pytest.fixture(autouse=True)
def _index_small_windows(monkeypatch):
    """So that a keyed window both keeps and discards its tree."""
    monkeypatch.setattr(indexes, "MIN_INDEXED_BASKETS", 5)


@parametrize_window_kinds
def test_results_equal_the_naive_model(unit, is_keyed, session_kind):
    result_count = 0
    for seed in SEEDS:
        rng = random.Random(f"{seed} {unit} {is_keyed} {session_kind}")
        options = generate_options(rng, unit, is_keyed, session_kind)
        timeline = Timeline(**options)
        model = NaivePipeline(timeline.settings)
        for clock_ms, records, idle_advance_ms in generate_batches(rng, options):
            timeline.apply_batch(clock_ms, records, idle_advance_ms=idle_advance_ms)
            model.apply_batch(clock_ms, records, idle_advance_ms)
            assert sort_by_key(timeline.results) == sort_by_key(model.results), (seed, options)
            assert timeline.rejections == model.rejections, (seed, options)
        result_count += len(model.results)
    assert result_count


@parametrize_window_kinds
def test_results_do_not_depend_on_the_batch_size(unit, is_keyed, session_kind):
    for seed in SEEDS[:2]:
        rng = random.Random(f"batch size {seed} {unit} {is_keyed} {session_kind}")
        options = generate_options(rng, unit, is_keyed, session_kind)
        records = [record for batch in generate_batches(rng, options) for record in batch.records]
        outputs = []
        for batch_size in (1, 7, len(records)):
            timeline = Timeline(**options)
            for start in range(0, len(records), batch_size):
                timeline.apply_batch(0, records[start : start + batch_size])
            final_results = sorted(timeline.finish_input())
            outputs.append((sort_by_key(timeline.results), timeline.rejections, final_results))
        assert outputs[0] == outputs[1] == outputs[2], (seed, options)


def generate_changed_options(rng, options, unit, is_keyed, session_kind):
    """Returns new values for settings that may change while the state is kept."""
    other_options = generate_options(rng, unit, is_keyed, session_kind)
    names = other_options.keys() & {"grace", "max_wait", "basket_gap", "window", "slide"}
    changed_options = {name: other_options[name] for name in names}
    if unit == "time":
        size_ms = int(options["window"].removesuffix("ms"))
        changed_options |= {"window": options["window"], "slide": f"{rng.randint(1, size_ms)}ms"}
    return changed_options


@parametrize_window_kinds
def test_a_restart_after_any_batch_changes_no_result(unit, is_keyed, session_kind):
    """Both timelines change their settings midway. Only one also restarts after every batch.

    With the second seed, that one's journal records the change without a new snapshot.
    """
    for seed in SEEDS[:2]:
        rng = random.Random(f"restart {seed} {unit} {is_keyed} {session_kind}")
        options = generate_options(rng, unit, is_keyed, session_kind)
        if rng.random() < 0.5 or unit == "landmark":
            options |= {"remine_every": "1m", "remine_size": rng.choice(["25", "30ms"])}
        changed_options = generate_changed_options(rng, options, unit, is_keyed, session_kind)
        context = seed, options, changed_options
        reference = Timeline(**options)
        restarted = Timeline(**options)
        for index, batch in enumerate(generate_batches(rng, options)):
            if index == 6:
                reference.restart_task(**changed_options)
                restarted.restart_task(defers_snapshot=seed == 1, **changed_options)
            for timeline in (reference, restarted):
                timeline.apply_batch(
                    batch.clock_ms, batch.records, idle_advance_ms=batch.idle_advance_ms
                )
            if rng.random() < 0.5:
                restarted.write_snapshot()
            restarted.restart_task()
            assert restarted.results == reference.results, context
            expected_remines = describe_remines(reference.pipeline)
            assert describe_remines(restarted.pipeline) == expected_remines, context
        assert restarted.rejections == reference.rejections
        assert restarted.finish_input() == reference.finish_input()


@pytest.mark.parametrize("window", ["6", "landmark"])
@pytest.mark.parametrize("remine_size", ["4", "25", "30ms"])
def test_a_remine_covers_exactly_its_range(window, remine_size):
    rng = random.Random(window + remine_size)
    records = []
    timeline = Timeline(window=window, slide=6, remine_size=remine_size)
    for batch in generate_batches(rng, {}, 30):
        timeline.apply_batch(batch.clock_ms, batch.records)
        records += batch.records
        if not records:
            continue
        if remine_size == "30ms":
            newest_ms = max(record.timestamp_ms for record in records)
            expected = [record for record in records if record.timestamp_ms > newest_ms - 30]
        else:
            expected = records[-int(remine_size) :]
        [(_, baskets, window_info, _)] = describe_remines(timeline.pipeline)
        assert baskets == format_baskets([[record.items for record in expected]])
        assert window_info.basket_count == len(expected)
        assert window_info.offsets == {
            partition: (min(offsets), max(offsets) + 1)
            for partition in range(PARTITION_COUNT)
            if (offsets := [record.offset for record in expected if record.partition == partition])
        }
