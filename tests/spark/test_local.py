"""Spark in local mode, against the naive oracle."""

import random
import shutil
from fractions import Fraction

import pytest

import mfi_core
from tests.support import oracle
from tests.support.baskets import generate_short_baskets
from tests.support.oracle import get_itemset_counts

pytest.importorskip("pyspark", reason="needs the extra 'spark'")
if not shutil.which("java"):
    pytest.skip("Spark needs Java", allow_module_level=True)

from mfi_spark import mine, mining
from tests.support.spark import create_basket_frame, open_spark_session

BASKETS = [*generate_short_baskets(random.Random(0), 300, 12), [], [" i1", None, "i1"]]
NORMALIZED_BASKETS = [*BASKETS[:-1], ["i1"]]


def test_spark_results_match_oracle(tmp_path, monkeypatch):
    """A single test, so that only one pytest process starts Spark."""
    with open_spark_session("local[2]", tmp_path) as spark:
        frame = create_basket_frame(spark, BASKETS, tmp_path / "baskets", file_count=2)
        check_list_column(frame)
        check_long_table(spark)
        check_errors(spark, frame)
        check_retry_after_fingerprint_mismatch(frame, monkeypatch)


def check_list_column(frame):
    single_task_result = mine(frame, min_count=4)
    assert (single_task_result.basket_count, get_itemset_counts(single_task_result)) == (
        302,
        oracle.mine_itemsets(NORMALIZED_BASKETS, 4, "maximal"),
    )
    partitioned_result = mine(
        frame, min_count=4, target="closed", max_size=3, min_confidence=0.4, memory=50_000
    )
    assert partitioned_result.partitions > 1
    assert get_itemset_counts(partitioned_result) == oracle.mine_itemsets(
        NORMALIZED_BASKETS, 4, "closed", 3
    )
    expected = oracle.mine_rules(NORMALIZED_BASKETS, 4, Fraction(2, 5), max_size=3)
    assert [rule[:3] for rule in partitioned_result.rules] == [rule[:3] for rule in expected]
    empty_result = mine(frame, min_count=400, partitions=2)
    assert (len(empty_result), empty_result.basket_count) == (0, 302)


def check_long_table(spark):
    lines = spark.sql(
        "VALUES (1, 'a', 7), (1, 'a', 8), (1, 'b', 7), (2, 'a', NULL) AS t(m, d, sku)"
    )
    result = mine(lines, min_count=1, items="sku", basket_by=["m", "d"], target="closed")
    assert (result.basket_count, get_itemset_counts(result)) == (3, [(("7",), 2), (("7", "8"), 1)])
    with pytest.raises(mfi_core.ItemError, match="some rows have no 'sku'"):
        mine(lines, items="m", basket_by="sku")
    with pytest.raises(mfi_core.ItemError, match="basket_by"):
        mine(lines, items="sku")


def check_errors(spark, frame):
    with pytest.raises(mfi_core.LimitError, match="more than 3 itemsets") as raised:
        mine(frame, min_count=4, max_itemsets=3)
    assert raised.value.limit == "max_itemsets"
    with pytest.raises(ValueError, match="target must be"):
        mine(frame, target="some")
    with pytest.raises(mfi_core.ItemError, match="an item is text"):
        mine(spark.sql("SELECT array(named_struct('sku', 'a')) AS items"))


def check_retry_after_fingerprint_mismatch(frame, monkeypatch):
    """Simulates the loss of a partition in the first attempt."""
    partition_baskets = mining._partition_baskets
    attempts = []

    def drop_partition_once(*arguments):
        chunks = partition_baskets(*arguments)
        attempts.append(chunks)
        return chunks.where("partition_id > 0") if len(attempts) == 1 else chunks

    monkeypatch.setattr(mining, "_partition_baskets", drop_partition_once)
    assert get_itemset_counts(mine(frame, min_count=4, partitions=2)) == oracle.mine_itemsets(
        NORMALIZED_BASKETS, 4, "maximal"
    )
    assert len(attempts) == 2
