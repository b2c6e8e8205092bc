"""Table rendering and the progress bar."""

import re
import sys
import time

import pytest

from mfi_worker.display.progress import ProgressBar
from mfi_worker.display.screen import Screen
from mfi_worker.display.tables import build_result_tables, build_sweep_table

RULE_METRICS = {"count": 3, "support": 0.3, "confidence": 0.75, "lift": 1.5}


def build_result(*itemsets, **extra_fields):
    return {
        "kind": "window",
        "key": None,
        "sequence": 4,
        "target": "maximal",
        "min_count": 100,
        "window": {"baskets": 10_000, "full": True},
        "itemsets": [{"items": items, "count": 1200, "support": 0.12} for items in itemsets],
        **extra_fields,
    }


@pytest.fixture
def simulate_terminal(capsys, monkeypatch):
    def patch_streams():
        monkeypatch.setenv("TERM", "xterm")
        for stream in (sys.stdout, sys.stderr):
            monkeypatch.setattr(stream, "isatty", lambda: True)

    return patch_streams


def render_tables(capsys, tables):
    Screen(live=False).show_tables(tables)
    return capsys.readouterr().out


def test_piped_result_with_rules_is_rendered_as_plain_columns(capsys):
    rules = [RULE_METRICS | {"antecedent": ["bread"], "consequent": ["jam"]}]
    result = build_result(["bread", "salt, fine"], rules=rules)
    assert render_tables(capsys, build_result_tables(result)) == (
        "Result 4: 1 maximal itemset in 10,000 baskets, min count 100\n"
        "count  support  items\n"
        '1,200   12.00%  bread, "salt, fine"\n'
        "\n"
        "1 rule\n"
        "count  support  confidence  lift  rule\n"
        "    3   30.00%      75.00%  1.50  bread => jam\n"
    )


@pytest.mark.parametrize("is_terminal", [False, True])
def test_markup_and_control_characters_are_not_interpreted(capsys, simulate_terminal, is_terminal):
    if is_terminal:
        simulate_terminal()
    items = ["[red]a[/b]", ":smile:", "\x1b[2J\x9b\n\u202e", "%s café"]
    output = render_tables(capsys, build_result_tables(build_result(items, key="[/k]\x1b]0;")))
    unstyled_output = re.sub(r"\x1b\[[\d;]*m", "", output)
    assert r"[red]a[/b], :smile:, \x1b[2J\x9b\n\u202e, %s café" in unstyled_output
    assert r"for [/k]\x1b]0;" in unstyled_output
    assert "\x1b" not in unstyled_output
    assert ("─" in unstyled_output) == is_terminal


def test_large_result_is_complete_and_bypasses_rich(capsys, simulate_terminal):
    simulate_terminal()
    result = build_result(*([str(item_id)] for item_id in range(20_000)))
    output = render_tables(capsys, build_result_tables(result))
    assert len(output.splitlines()) == 20_002
    assert "\x1b" not in output


def test_truncated_table_reports_omitted_row_count():
    (table,) = build_result_tables(build_result(["a"], ["b"], ["c"]), max_rows=2)
    assert [row[-1] for row in table.rows] == ["a", "b"]
    assert table.footer == ["and 1 more"]


def test_raised_threshold_and_empty_result_are_explained(capsys):
    result = build_result(status="threshold_raised", requested_min_count=7)
    output = render_tables(capsys, build_result_tables(result))
    assert "raised from 7" in output
    assert "A lower one finds more" in output


def test_sweep_marks_support_that_exceeds_limits(capsys):
    row = {"support": 0.001, "min_count": 10, "itemsets": None, "seconds": 60.0}
    output = render_tables(capsys, [build_sweep_table([row], "closed")])
    assert output.startswith("Closed itemsets by support\n")
    assert output.splitlines()[-1].split()[:7] == ["0.1%", "10", "-", "-", "-", "60.00", "past"]


def test_progress_bar_appears_only_on_terminal(capsys, simulate_terminal, monkeypatch):
    monkeypatch.setattr("mfi_worker.display.progress._START_DELAY_SECONDS", 0)
    with ProgressBar() as report_progress:
        report_progress("Reading", 1, 2)
    assert capsys.readouterr() == ("", "")
    simulate_terminal()
    stderr = ""
    with ProgressBar() as report_progress:
        report_progress("[Reading]", 1, 2)
        for _ in range(1000):
            stderr += capsys.readouterr().err
            if "50%" in stderr:
                break
            time.sleep(0.02)
    assert "[Reading]" in stderr
    assert "50%" in stderr
