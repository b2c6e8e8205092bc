"""The web page and HTTP API of `mfi serve`, and the static report of `mfi mine --html`.

A `TopicTailer` reads a Kafka topic into a `ResultStore` or a `TrendStore`, which `Api` queries.
This package re-exports nothing, so that the report works without the `serve` extra.
"""
