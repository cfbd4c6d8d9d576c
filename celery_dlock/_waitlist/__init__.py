"""The line of calls that wait for a key."""
