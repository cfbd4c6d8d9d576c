"""The names of the Redis keys. They are part of the stored format."""

import re
import zlib
from collections.abc import Collection
from urllib.parse import quote

from celery_dlock.backends._contract import Name
from celery_dlock.backends._step import is_list

#: Over how many slots of a cluster releases 0.1 and 0.2 spread their keys.
_BUCKETS = 16


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def encode_name(name: Name) -> bytes:
    return _encode(f"{name.facet}:{name.key}")


def decode_name(encoded: bytes) -> Name:
    """Raises `ValueError` if `encode_name` can't have returned this."""
    facet, colon, key = encoded.decode(errors="surrogatepass").partition(":")
    if not colon:
        raise ValueError("it has no facet")
    return Name(key, facet)


class Keys:
    """A record is at ``ROOTlease:FACET:KEY``, and a list at ``ROOTlist:FACET:KEY``."""

    def __init__(self, prefix: str) -> None:
        self.root = _encode(prefix) + b":"
        #: The roots of the records that are JSON: those of Redlock, and of releases 0.1 and 0.2.
        #: All are equally long.
        self.json_roots = [self.root]

    def of(self, name: Name) -> bytes:
        return self.root + (b"list:" if is_list(name) else b"lease:") + encode_name(name)

    def json_root(self, name: Name) -> bytes:
        return self.root

    def json_record(self, name: Name) -> bytes:
        return self.json_root(name) + b"lease:" + encode_name(name)

    def json_pattern(self) -> bytes:
        """A pattern for SCAN that matches every such record, and perhaps other keys."""
        return re.sub(rb"[][*?\\]", rb"\\\g<0>", self.root) + b"lease:*"

    def name_in(self, key: bytes) -> bytes | None:
        """The encoded name in such a record's key. ``None`` for any other key."""
        length = len(self.json_roots[0])
        if key[:length] in self.json_roots and key.startswith(b"lease:", length):
            return key[length + len(b"lease:") :]
        return None


class ClusterKeys(Keys):
    """A script may use only one slot, so the root has a hash tag."""

    def __init__(self, prefix: str) -> None:
        # Redis hashes what is in the first braces of a key, so the prefix must have none.
        self._quoted = quoted = quote(_encode(prefix), safe=":/")
        self.root = f"{quoted}:{{{quoted}:}}:".encode()
        self.json_roots = [f"{quoted}:{{{bucket:x}}}:".encode() for bucket in range(_BUCKETS)]

    def json_root(self, name: Name) -> bytes:
        return self.json_roots[zlib.crc32(_encode(name.key)) % _BUCKETS]

    def json_pattern(self) -> bytes:
        return f"{self._quoted}:{{?}}:lease:*".encode()


def ranges_of(families: Collection[str] | None) -> list[tuple[bytes, bytes]]:
    """Where the names of these families are in the sorted set of names, for ZRANGEBYLEX."""
    if families is None:
        return [(b"-", b"+")]
    stems = {_encode(f"{'list' if x.startswith('@') else 'lease'}:{x}") for x in families}
    return [
        (b"[" + stem + mark, b"(" + stem + following)
        for stem in sorted(stems)
        for mark, following in ((b":", b";"), (b".", b"/"))
    ]
