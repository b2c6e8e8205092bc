"""Deserialization: from the bytes of a message to its items, timestamp, key and session id.

`RecordDeserializer` (Kafka metadata) calls `MessageDecoder` (formats and size limits), which calls
`FieldExtractor` (filter, paths and dictionary encoding). The file readers use the last two.
"""
