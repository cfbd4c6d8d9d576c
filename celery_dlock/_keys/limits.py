"""What a key may be."""

from celery_dlock.errors import ConfigurationError

LONGEST_KEY = 4096
#: The most holders that one key can be limited to.
LARGEST_LIMIT = 1000


def check_key(key: object) -> str:
    if not isinstance(key, str) or not key:
        raise ConfigurationError(f"a key must be a string that is not empty, not {key!r:.80}")
    if len(key) > LONGEST_KEY:
        raise ConfigurationError(
            f"the key {key[:40]!r}... has {len(key)} characters, and the limit is {LONGEST_KEY}. "
            "Use a digest of its long part"
        )
    return str.__str__(key)
