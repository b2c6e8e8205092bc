"""The public data sets, which are stored outside the repository."""

import csv
import gzip
import os
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest

DATA_DIRECTORY = Path(
    os.environ.get("MFI_TEST_DATA", Path(__file__).parents[3] / "shared" / "data")
)


def get_data_path(name):
    """Returns the path of a data set. Skips the test if it is missing."""
    if not (DATA_DIRECTORY / name).exists():
        pytest.skip(f"the public data set {name} is not in {DATA_DIRECTORY}")
    return DATA_DIRECTORY / name


@cache
def read_dat_baskets(name):
    with gzip.open(get_data_path(f"{name}.dat.gz"), "rt") as lines:
        return [line.split() for line in lines]


def read_invoice_lines():
    """Yields the rows of online-retail, which has one item per row."""
    with gzip.open(get_data_path("online-retail.csv.gz"), "rt") as file:
        yield from csv.DictReader(file)


def read_csv_baskets(name):
    """Returns the baskets of groceries.csv (one basket per row) or bakery.csv (one item)."""
    with get_data_path(name).open() as file:
        if name == "groceries.csv":
            return [list(filter(None, map(str.strip, row))) for row in csv.reader(file)]
        orders = defaultdict(list)
        for row in csv.DictReader(file):
            orders[row["Transaction"]].append(row["Item"].strip())
    return list(orders.values())
