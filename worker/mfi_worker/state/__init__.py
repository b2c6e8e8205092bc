"""The changelog: what the state topic holds, how it is serialized, and how it is replayed."""
