"""Reads records from files: JSON, delimited text and Parquet."""

from mfi_worker.files.reader import read_file, read_raw_messages

__all__ = ["read_file", "read_raw_messages"]
