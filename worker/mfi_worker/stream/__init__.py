"""The stream processing itself: ordering, watermarks, sessions and windows. It does no I/O."""
