"""Two executor processes, on the public data."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import mfi_core
from tests.support.data import get_data_path, read_dat_baskets
from tests.support.environment import KafkaTestEnvironment
from tests.support.workers import wait_until

pytestmark = pytest.mark.soak
pyspark = pytest.importorskip("pyspark", reason="needs the extra 'spark'")

from mfi_spark import mine  # noqa: E402
from tests.support.spark import create_basket_frame, find_child_processes, open_spark_session  # noqa: E402

QUERIES = [
    {},
    {"target": "closed"},
    {"target": "all", "max_size": 3, "min_confidence": "60%"},
]


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    kafka_package = f"org.apache.spark:spark-sql-kafka-0-10_2.13:{pyspark.__version__}"
    directory = tmp_path_factory.mktemp("spark")
    with open_spark_session(
        "local-cluster[2,1,1024]", directory, {"spark.jars.packages": kafka_package}
    ) as session:
        yield session


def assert_same_result(actual, expected):
    assert len(expected) > 10
    assert (actual.basket_count, actual.min_count) == (expected.basket_count, expected.min_count)
    assert list(actual) == list(expected)
    assert list(actual.rules or ()) == list(expected.rules or ())


@pytest.mark.parametrize(("name", "support"), [("retail", "0.05%"), ("chess", "65%")])
def test_list_column_matches_library(spark, tmp_path, name, support):
    baskets = read_dat_baskets(name)
    frame = create_basket_frame(spark, baskets, tmp_path / name)
    for query in QUERIES:
        expected = mfi_core.mine(baskets, support, **query)
        for partitions in (None, 4):
            assert_same_result(mine(frame, support, partitions=partitions, **query), expected)


def test_long_table_matches_library(spark):
    pandas = pytest.importorskip("pandas")
    path = str(get_data_path("online-retail.csv.gz"))
    columns = {"basket_by": "InvoiceNo", "items": "StockCode"}
    baskets = mfi_core.Baskets.from_table(pandas.read_csv(path, dtype=str), **columns)
    frame = spark.read.csv(path, header=True, escape='"').cache()
    for query in QUERIES:
        expected = mfi_core.mine(baskets, "0.7%", **query)
        for partitions in (None, 5):
            assert_same_result(
                mine(frame, "0.7%", partitions=partitions, **columns, **query), expected
            )


def test_burst_in_small_partitions_matches_library(spark, tmp_path):
    """Each item of the burst is frequent, and every pair of them is just below the threshold."""
    burst_items = [f"w{item}" for item in range(40)]
    baskets = (
        [burst_items] * 49 + [[item] for item in burst_items] + read_dat_baskets("retail")[:5000]
    )
    frame = create_basket_frame(spark, baskets, tmp_path / "burst")
    for partitions in (3, 40):
        assert_same_result(
            mine(frame, min_count=50, partitions=partitions), mfi_core.mine(baskets, min_count=50)
        )


@pytest.mark.parametrize("progress", [0.1, 0.5, 0.8])
def test_result_is_exact_after_executor_is_killed(spark, tmp_path, progress):
    """The executor is killed once the fraction `progress` of the run's Spark jobs has started."""
    baskets = read_dat_baskets("retail")
    tracker = spark.sparkContext.statusTracker()
    # After a shuffle, rows that Spark recomputes may be in another order.
    frame = create_basket_frame(spark, baskets, tmp_path / "retail").repartition(4)
    initial_job_count = len(tracker.getJobIdsForGroup())
    mine(frame, "0.05%", partitions=4)
    jobs_per_run = len(tracker.getJobIdsForGroup()) - initial_job_count
    kill_job_count = initial_job_count + (1 + progress) * jobs_per_run
    with ThreadPoolExecutor() as pool:
        future = pool.submit(mine, frame, "0.05%", partitions=4)
        wait_until(lambda: len(tracker.getJobIdsForGroup()) >= kill_job_count, "the job")
        find_child_processes("CoarseGrainedExecutorBackend")[0].kill()
        assert not future.done()
        assert_same_result(future.result(), mfi_core.mine(baskets, "0.05%"))


def read_doc_example(title, replacements):
    """Returns the code under `title` in docs/spark.md, with its string literals replaced."""
    page = (Path(__file__).parents[2] / "docs/spark.md").read_text()
    code = page.split(f"## {title}")[1].split("```py")[1].split("```")[0]
    for placeholder, value in replacements.items():
        code = code.replace(f'"{placeholder}"', repr(value))
    return code


def test_documented_parquet_example(spark, tmp_path):
    baskets = read_dat_baskets("retail")
    lines = create_basket_frame(spark, baskets, tmp_path / "lists")
    lines = lines.selectExpr("monotonically_increasing_id() AS order", "items")
    path = f"{tmp_path}/lines"
    lines.selectExpr("order", "explode(items) AS sku").write.parquet(path)
    namespace = {"spark": spark}
    exec(read_doc_example("From Parquet", {"order_lines": path}), namespace)
    assert_same_result(namespace["result"], mfi_core.mine(baskets, "0.1%", min_confidence="50%"))


def test_documented_kafka_example(spark, cluster, tmp_path):
    baskets = read_dat_baskets("retail")
    with closing(KafkaTestEnvironment(cluster.address, tmp_path)) as environment:
        environment.create_topic()
        environment.send_records([{"value": "not JSON"}, {"key": "gone"}, *baskets])
        replacements = {"localhost:9092": cluster.address, "baskets": environment.input_topic}
        namespace = {"spark": spark}
        exec(read_doc_example("From a topic's history", replacements), namespace)
    assert_same_result(namespace["result"], mfi_core.mine(baskets, "0.1%"))
