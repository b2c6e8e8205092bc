"""Association rules, compared with pyfim and mlxtend."""

from functools import partial

import fim
import pandas
from mlxtend.frequent_patterns import association_rules, fpgrowth

from mfi_core import mine
from tests.benchmarks.library import build_one_hot_frame, load_baskets
from tests.benchmarks.measure import Table, format_ms, format_ratio, time_call
from tests.support.data import read_csv_baskets

RUN_COUNT = 5


def benchmark_rules():
    columns = "pyfim's rules", "pyfim, ms", "Our rules", "Ours, ms", "Ratio"
    table = Table("Rules at 50% confidence", "Data / count", *columns)
    for name, min_count in (("retail", 20), ("T10I4D100K", 100), ("BMS-WebView-1", 50)):
        baskets = load_baskets(name)
        run_pyfim = partial(fim.arules, baskets, supp=-min_count, conf=50, zmin=2, mode="o")
        run_mfi = partial(mine, baskets, min_count=min_count, min_confidence="50%")
        runs = [(time_call(run_pyfim)[0], time_call(run_mfi)[0]) for _ in range(RUN_COUNT)]
        pyfim_seconds, mfi_seconds = map(min, zip(*runs, strict=True))
        pyfim_rules = run_pyfim()
        mfi_rules = run_mfi().rules
        # pyfim returns only the rules with one item in the consequent.
        assert len(pyfim_rules) == sum(len(rule.consequent) == 1 for rule in mfi_rules)
        table.print_row(
            f"{name} / {min_count}",
            len(pyfim_rules),
            format_ms(pyfim_seconds),
            len(mfi_rules),
            format_ms(mfi_seconds),
            format_ratio(pyfim_seconds / mfi_seconds),
        )
    for name in ("groceries", "bakery"):
        rule_count = assert_rules_match_mlxtend(read_csv_baskets(f"{name}.csv"))
        print(f"\nOn {name}, all {rule_count:,} rules equal mlxtend's.")


def sort_rule_frame(rules):
    sides = rules[["antecedents", "consequents"]].map(lambda items: tuple(sorted(items)))
    return rules.assign(**sides).sort_values(list(sides), ignore_index=True)


def assert_rules_match_mlxtend(baskets):
    """Returns the number of rules."""
    frame = build_one_hot_frame(baskets)
    expected = association_rules(fpgrowth(frame, 0.01, use_colnames=True), min_threshold=0.05)
    actual = mine(baskets, min_confidence=0.05).rules.to_pandas()
    pandas.testing.assert_frame_equal(sort_rule_frame(actual), sort_rule_frame(expected))
    return len(actual)
