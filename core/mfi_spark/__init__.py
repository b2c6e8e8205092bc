"""H-mine's partitioned algorithm, with Spark running the partitions. See docs/spark.md."""

try:
    from mfi_spark.mining import mine
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"mfi_spark needs the extra 'spark' ({error.name} is missing). "
        'In the checkout, run: pip install ".[spark]"',
        name=error.name,
    ) from None

__all__ = ["mine"]
