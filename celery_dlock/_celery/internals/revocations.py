"""What a worker's main process knows of revoked calls. A pool's child does not hear of them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from celery.utils.functional import maybe_list
from celery.worker import state


class Revocations(NamedTuple):
    ids: frozenset[str]
    stamps: Mapping[str, Any]

    @classmethod
    def known(cls) -> "Revocations":
        return cls(frozenset(state.revoked), dict(state.revoked_stamps))

    def include(self, headers: Mapping[str, Any]) -> bool:
        stamps = headers.get("stamps") or {}
        return headers["id"] in self.ids or any(
            value in (maybe_list(revoked) or ())
            for name, revoked in self.stamps.items()
            for value in maybe_list(stamps.get(name)) or ()
        )
