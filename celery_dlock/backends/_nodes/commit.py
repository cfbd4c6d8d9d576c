"""Commits a change, even if its pages make it too large for one transaction.

No one sees a page until a root leads to it. So new pages can be written before the transaction, and
old ones deleted after it. A client that dies in between leaves them behind, so it is a last resort.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from celery_dlock.backends._nodes.pages import is_page
from celery_dlock.backends._nodes.store import Conflict, Nodes, Write
from celery_dlock.errors import BackendUnavailable


class TooLarge(Exception):
    pass


def commit(nodes: Nodes, writes: Sequence[Write], *, can_be_cut: bool = False) -> None:
    """Raises `Conflict` or `TooLarge` if it has changed nothing."""
    if nodes.fits(writes):
        if writes and not nodes.commit(writes):
            raise Conflict
        return
    rest = [write for write in writes if not is_page(write.path)]
    new = [write for write in writes if is_page(write.path) and write.verb == "create"]
    if can_be_cut or not (nodes.fits(rest) and all(nodes.fits([write]) for write in new)):
        raise TooLarge
    if not (all(map(nodes.commit, _in_parts(nodes, new))) and nodes.commit(rest)):
        _delete(nodes, new)
        raise Conflict
    _delete(nodes, [write for write in writes if is_page(write.path) and write.verb == "delete"])


def _delete(nodes: Nodes, pages: Sequence[Write]) -> None:
    with suppress(BackendUnavailable):  # The caller is to learn what became of the change itself.
        for part in _in_parts(nodes, [Write("delete", page.path) for page in pages]):
            nodes.commit(part)


def _in_parts(nodes: Nodes, writes: Sequence[Write]) -> Iterator[Sequence[Write]]:
    if not nodes.fits(writes):
        yield from _in_parts(nodes, writes[::2])
        yield from _in_parts(nodes, writes[1::2])
    elif writes:
        yield writes
