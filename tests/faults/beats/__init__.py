"""The fault run for `dedupe_beat`: ``python -m tests.faults.beats``."""
