"""The Kafka worker and the `mfi` command."""
