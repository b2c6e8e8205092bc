"""Frames, arrays and columns are read as the same baskets as plain lists."""

import random

import numpy as np
import pytest

from mfi_core import Baskets, ItemError, Trends, Window, mine

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")
sparse = pytest.importorskip("scipy.sparse")

ITEMS = ["ale", "jam", "tea", "œuf", "rye"]


def generate_baskets(seed):
    rng = random.Random(seed)
    return [sorted(rng.sample(ITEMS, rng.randrange(5))) for _ in range(40)]


def to_one_hot_array(baskets):
    return np.array([[name in basket for name in ITEMS] for basket in baskets])


def to_one_hot_frame(baskets):
    return pd.DataFrame(to_one_hot_array(baskets), columns=ITEMS)


def to_padded_frame(baskets):
    return pd.DataFrame([basket + [None] * (4 - len(basket)) for basket in baskets])


def read_baskets(source):
    return [sorted(basket) for basket in Baskets.of(source).tolist()]


CONVERTERS = {
    "dict": lambda baskets: dict(enumerate(baskets, 100)),
    "pandas booleans": to_one_hot_frame,
    "pandas integers": lambda baskets: to_one_hot_frame(baskets).astype(int),
    "pandas ones among NaN": lambda baskets: (
        to_one_hot_frame(baskets).astype(float).replace(0, np.nan)
    ),
    "pandas nullable": lambda baskets: (
        to_one_hot_frame(baskets).astype("boolean").where(to_one_hot_frame(baskets))
    ),
    "pandas sparse": lambda baskets: to_one_hot_frame(baskets).astype(pd.SparseDtype(bool, False)),
    "pandas pivot": lambda baskets: pd.concat({"quantity": to_one_hot_frame(baskets)}, axis=1),
    "pandas padded": to_padded_frame,
    "pandas lists": pd.Series,
    "pandas Arrow lists": lambda baskets: pd.Series(
        baskets, dtype=pd.ArrowDtype(pa.list_(pa.string()))
    ),
    "padded lists": lambda baskets: [basket + [np.nan] * (5 - len(basket)) for basket in baskets],
    "padded array": lambda baskets: to_padded_frame(baskets).to_numpy(),
    "polars booleans": lambda baskets: pl.DataFrame(to_one_hot_array(baskets), ITEMS),
    "polars integers": lambda baskets: pl.DataFrame(
        to_one_hot_array(baskets).astype(np.uint8), ITEMS
    ),
    "polars lists": lambda baskets: pl.Series(baskets, dtype=pl.List(pl.String)),
    "polars categories": lambda baskets: pl.Series(baskets, dtype=pl.List(pl.Categorical)),
    "polars frame of lists": lambda baskets: pl.DataFrame(
        {"id": range(len(baskets)), "items": pa.array(baskets)}
    ),
    "Arrow lists": lambda baskets: pa.array([basket or None for basket in baskets]),
    "Arrow slice": lambda baskets: pa.array([["x"], *baskets, ["y"]])[1:-1],
    "Arrow chunks": lambda baskets: pa.chunked_array(
        [baskets[:7], baskets[7:]], pa.large_list(pa.large_string())
    ),
    "Arrow booleans": lambda baskets: pa.table(
        dict(zip(ITEMS, to_one_hot_array(baskets).T, strict=True))
    ),
}


@pytest.mark.parametrize("format_name", CONVERTERS)
@pytest.mark.parametrize("seed", range(3))
def test_every_input_format_yields_same_baskets(format_name, seed):
    baskets = generate_baskets(seed)
    assert read_baskets(CONVERTERS[format_name](baskets)) == baskets
    window = Window(100)
    window.extend(CONVERTERS[format_name](baskets))
    assert list(window.mine(min_count=3)) == list(mine(baskets, min_count=3))


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        np.asfortranarray,
        lambda cells: cells.astype(np.int8),
        lambda cells: cells.astype(float),
        pd.DataFrame,
        sparse.csr_matrix,
        sparse.csc_array,
        lambda cells: sparse.coo_array(cells * 3),
    ],
)
def test_unnamed_columns_are_labeled_by_index(convert):
    baskets = generate_baskets(0)
    expected = [sorted(str(ITEMS.index(name)) for name in basket) for basket in baskets]
    assert read_baskets(convert(to_one_hot_array(baskets))) == expected
    assert list(mine(convert(to_one_hot_array(baskets)), min_count=3)) == list(
        mine(expected, min_count=3)
    )


def test_integer_items_stay_integers_with_nan_padding():
    assert read_baskets(np.array([[7, 12], [3, np.nan]])) == [["12", "7"], ["3"]]
    assert read_baskets(to_padded_frame([[7, 12, 5], [3], [12, 3]])) == [
        ["12", "5", "7"],
        ["3"],
        ["12", "3"],
    ]
    assert read_baskets(pa.array([[7, None], [3]])) == [["7"], ["3"]]


@pytest.mark.parametrize("table_type", [dict, pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("seed", range(3))
def test_long_table_matches_naive_grouping(table_type, seed):
    rng = random.Random(seed)
    choices = {"member": [7, 8, 9], "day": ["mon", "tue"], "sku": [*ITEMS, " tea", None]}
    columns = {name: rng.choices(values, k=30) for name, values in choices.items()}
    for basket_by in ("member", ["member", "day"]):
        expected = {}
        for member, day, sku in zip(*columns.values(), strict=True):
            basket_id = member if basket_by == "member" else (member, day)
            expected[basket_id] = expected.pop(basket_id, set()) | ({sku.strip()} if sku else set())
        baskets = Baskets.from_table(table_type(columns), basket_by=basket_by, items="sku")
        assert read_baskets(baskets) == list(map(sorted, expected.values()))


@pytest.mark.parametrize("table_type", [dict, pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([-1, -1, 4, 9], [["a", "b"], ["c"], ["d"]]),
        ([7, 7, 7, 7], [["a", "b", "c", "d"]]),
        ([1, 2, 2, 1], [["b", "c"], ["a", "d"]]),
    ],
)
def test_integer_ids_need_not_be_sorted(table_type, ids, expected):
    columns = {"id": ids, "sku": list("abcd")}
    assert read_baskets(Baskets.from_table(table_type(columns), "id", "sku")) == expected


def test_long_table_accepts_list_column():
    table = pa.table({"id": [1, 2, 1], "items": [["a", "b"], None, ["b", "c"]]})
    assert read_baskets(Baskets.from_table(table, "id", "items")) == [[], ["a", "b", "c"]]


@pytest.mark.parametrize(
    ("source", "expected_hint"),
    [
        (np.array([[2, 0, 0], [0, 0, 5], [1, 1, 0]]), r"array > 0.*from_lists"),
        (np.array([[2, np.nan, 1], [np.nan, 3, 4]]), "array > 0"),
        (np.array([[1, 2, -1], [1, 2, 3]]), "no padding"),
        (pd.DataFrame({101: [2, np.nan, 1], 102: [np.nan, 3, 1], 205: [1, 2, 2]}), "frame > 0"),
        (np.array([[pd.NA, True], [False, True]]), "one-hot"),
        (pd.DataFrame({"tea": [2, 0, 1], "jam": [0, 0, 3]}), "frame > 0"),
        (pd.DataFrame({"order": [1, 1, 2], "sku": ["a", "b", "a"]}), "from_table"),
        (pl.DataFrame({"order": [1, 1, 2], "sku": ["a", "b", "a"]}), "from_table"),
        (pd.DataFrame([[1, "a"], [1, "b"], [2, "a"]]), "from_table"),
        (to_one_hot_frame(generate_baskets(0)).assign(id=range(40)), "'id'"),
        (pd.DataFrame({"id": [1], "items": [["a"]]}), r"frame\['items'\]"),
        (to_one_hot_array(generate_baskets(0)).tolist(), "one-hot"),
        (to_one_hot_array(generate_baskets(0)).astype(int).tolist(), "one-hot"),
        ({"order": [1, 1, 2], "sku": ["a", "b", "a"]}.items(), "an item is text"),
        (pl.DataFrame({"a": [True]}).lazy(), "Collect"),
    ],
)
def test_ambiguous_input_is_rejected_with_hint(source, expected_hint):
    full_window = Window(1000)
    full_window.extend([["tea"]] * 1000)
    for consume in (mine, Window(100).extend, full_window.extend, Trends(100).extend):
        with pytest.raises(ItemError, match=expected_hint):
            consume(source)


@pytest.mark.parametrize("table_type", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_long_table_rejects_missing_id_or_column(table_type):
    with pytest.raises(ItemError, match="some rows have no 'id'"):
        Baskets.from_table(table_type({"id": [1, None], "sku": ["a", "b"]}), "id", "sku")
    with pytest.raises(ItemError, match="no column 'Sku'"):
        Baskets.from_table(table_type({"id": [1], "sku": ["a"]}), "id", "Sku")


def test_lazy_frame_is_rejected():
    with pytest.raises(ItemError, match="Collect"):
        Baskets.from_table(pl.DataFrame({"id": [1], "sku": ["a"]}).lazy(), "id", "sku")
