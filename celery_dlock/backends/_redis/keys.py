"""The names of the Redis keys. They are part of the stored format."""

import re
import zlib
from urllib.parse import quote

from celery_dlock.backends._contract import Name

#: After a root: the sorted set that says when each waitlist next needs a look.
SCHEDULE = b"wait-schedule"
_WAITLIST_PARTS = (b"order", b"due", b"ids", b"data")
#: With another number of buckets, a key would be looked for in the wrong place.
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
    """A record is at ``PREFIX:lease:FACET:KEY``, and its waitlist is under ``PREFIX:wait-*``."""

    def __init__(self, prefix: str) -> None:
        #: What a key can start with. All roots are equally long.
        self.roots = [_encode(prefix) + b":"]
        #: Where notifications are published.
        self.channel = self.roots[0] + b"wake-ups"

    def root(self, name: Name) -> bytes:
        return self.roots[0]

    def record(self, name: Name) -> bytes:
        return self.root(name) + b"lease:" + encode_name(name)

    def record_and_order(self, name: Name) -> tuple[bytes, ...]:
        """The record, and the key that exists if the name's waitlist has entries."""
        root, encoded = self.root(name), encode_name(name)
        return root + b"lease:" + encoded, root + b"wait-order:" + encoded

    def waitlist(self, name: Name) -> list[bytes]:
        """The keys that ``waitlist.lua`` expects."""
        root, encoded = self.root(name), encode_name(name)
        parts = [b"%bwait-%b:%b" % (root, part, encoded) for part in _WAITLIST_PARTS]
        return [*parts, root + b"waitlists", root + SCHEDULE]

    def waitlist_sets(self) -> list[bytes]:
        """The sets of the names whose waitlists have entries."""
        return [root + b"waitlists" for root in self.roots]

    def pattern(self) -> bytes:
        """A pattern for SCAN that matches every record, and perhaps other keys."""
        untagged = (self.roots[0] + b"lease:").partition(b"{")[0]
        return re.sub(rb"[][*?\\]", rb"\\\g<0>", untagged) + b"*"

    def name_in(self, key: bytes) -> bytes | None:
        """The encoded name in a record's key. ``None`` for any other key."""
        length = len(self.roots[0])
        if key[:length] in self.roots and key.startswith(b"lease:", length):
            return key[length + len(b"lease:") :]
        return None


class ClusterKeys(Keys):
    """Spreads the keys over buckets, each with its own hash tag.

    A script may use only one slot, and parking also updates the set of waitlists. So each bucket
    has its own such set.
    """

    def __init__(self, prefix: str) -> None:
        # Redis hashes what is in the first braces of a key, so the prefix must have none.
        quoted = quote(_encode(prefix), safe=":/")
        self.roots = [f"{quoted}:{{{bucket:x}}}:".encode() for bucket in range(_BUCKETS)]
        self.channel = self.roots[0] + b"wake-ups"

    def root(self, name: Name) -> bytes:
        return self.roots[zlib.crc32(_encode(name.key)) % _BUCKETS]
