"""One call of a task: all that a decision needs to know about it."""

from typing import NamedTuple

from celery_dlock._core import markers
from celery_dlock._core.header import Header
from celery_dlock._core.holders import Busy, Caller, info_of
from celery_dlock._core.ids import digest
from celery_dlock._core.options import Options
from celery_dlock.backends import Claim, Name, Tenure


class Call(NamedTuple):
    caller: Caller
    options: Options
    keys: list[str]
    header: Header
    #: How often it was replaced, and how often it was retried.
    attempt: tuple[int, int] = (0, 0)
    #: The id of the task that sent it.
    parent_id: str | None = None
    #: The broker says that it has delivered this message before.
    redelivered: bool = False
    #: It has an ETA. If that is past the visibility timeout, the broker delivers it several times.
    scheduled: bool = False

    @property
    def tag(self) -> str:
        """The same for all deliveries of one attempt."""
        name, id = self.caller
        return digest(f"{name} {id} {list(self.attempt)}") if id else ""

    @property
    def marker(self) -> Name:
        return markers.name_of(self.keys[0], self.tag, self.header.sending)

    @property
    def may_have_copies(self) -> bool:
        return self.header.copied or self.scheduled

    @property
    def continues(self) -> bool:
        """It is a retry or a replacement, and so carries on a call that has already begun."""
        return any(self.attempt)

    @property
    def is_never_skipped(self) -> bool:
        return self.continues or self.header.met_duplicate or self.header.from_holder

    def with_header(self, header: Header) -> "Call":
        return self if header is self.header else self._replace(header=header)

    def claim(self, owner: str, replacing: str = "", fair: bool = False) -> Claim:
        last = {"last": self.keys[-1]} if len(self.keys) > 1 else {}
        info = self.caller.info(sending=self.header.sending, attempt=self.attempt, **last)
        options = self.options
        return Claim(
            owner, options.ttl, info, options.limit, options.min_hold, self.tag, replacing, fair
        )

    def has_my_id(self, tenure: Tenure) -> bool:
        return bool(self.caller.task_id) and info_of(tenure).get("id") == self.caller.task_id

    def own_hold(self, busy: Busy) -> Tenure | None:
        """The minimum hold that an earlier attempt of this call has left."""
        holds = (tenure for tenure in busy.holders if not tenure.running)
        return next((hold for hold in holds if self.continues and self.has_my_id(hold)), None)
