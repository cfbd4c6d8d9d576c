"""``on_conflict="cancel"``: a run is interrupted once a later call of its task has been sent.

Calls wait and replace each other as under ``"coalesce"``, whose record names the latest of them. A
sender writes that record too, since the call may find no free slot until the old run has ended.
Each process looks at the records of its runs a few times a second. A run keeps its lease until its
body has ended, so the next one never starts beside it.
"""

from contextlib import suppress

from celery_dlock._admission import latest
from celery_dlock._conditions.base import Body, Cancelled, Condition, Outgoing, Send
from celery_dlock._core.call import Call
from celery_dlock._core.holders import Busy, Caller, holder_of
from celery_dlock._core.options import Options
from celery_dlock._leases.interrupting import run_watched
from celery_dlock._leases.lease import Lease, parts_of
from celery_dlock._leases.renewer import Renewer
from celery_dlock._leases.scope import current_scope
from celery_dlock._leases.watch import Interrupted, Watch
from celery_dlock._process.runtime import runtime
from celery_dlock._process.store import Store
from celery_dlock.backends import Name, Tenure
from celery_dlock.errors import BackendUnavailable

_INTERVAL = 0.25


class Cancel(Condition):
    @staticmethod
    def applies(options: Options) -> bool:
        return options.policy.cancels

    def when_sent(self, call: Outgoing, send: Send) -> object:
        if call.header.on_conflict not in ("", call.options.policy.name):
            return send()
        if call.earlier.sending:  # A retry is as old as its call.
            call.header = call.header._replace(order=call.earlier.order)
            return send()
        sent, header = send(), call.header
        if header.order and call.keys and not header.from_holder:
            with suppress(BackendUnavailable):  # Then its worker does it.
                _announce(call)
        return sent

    def when_arrived(self, call: Call, store: Store) -> Call:
        if call.header.order or not call.options.policy.cancels or _is_nested(call):
            return call
        link, name = store.gate.lines.link, _record_of(call)
        if call.local and not call.continues:
            latest.announce(link, name, call.caller, order := latest.next_order(link, name))
        else:
            order = link.now()
        return call.with_header(call.header._replace(order=order))

    def may_start(self, call: Call, store: Store) -> Busy | None:
        """The step that acquires has looked already, unless the call has a turn or never yields."""
        if not _may_be_cancelled(call) or (call.is_replaceable and not call.header.entry):
            return None
        (successor,) = _successors(store, [call])
        return successor and _refusal(call, successor)

    def around_body(self, call: Call, store: Store, lease: Lease, body: Body) -> object:
        if not _may_be_cancelled(call) or parts_of(lease)[0].depth > 1:
            return body()
        run, lookout = _Run(call, store), runtime.state_of(store.renewer, _Lookout)
        lookout.add(run)
        try:
            value = run_watched(run, body)
        except Interrupted:
            if run.interruption is None:
                raise
        finally:
            lookout.runs.discard(run)
        # A body may catch the interruption, and one outside the main thread never gets it.
        if run.successor and (run.interruption or not run.is_armed):
            raise Cancelled(_refusal(call, run.successor))
        return value


class _Run(Watch):
    def __init__(self, call: Call, store: Store) -> None:
        super().__init__(())
        self.call, self.store = call, store
        self.successor: Tenure | None = None

    @property
    def loss(self) -> str:
        return str(_refusal(self.call, self.successor)) if self.successor else ""


class _Lookout:
    """One request for all the runs of a process, made by its renewer."""

    def __init__(self, renewer: Renewer) -> None:
        self.runs: set[_Run] = set()

    def add(self, run: _Run) -> None:
        self.runs.add(run)
        run.store.renewer.once(self._look, _INTERVAL)

    def _look(self) -> None:
        if not (runs := [run for run in self.runs.copy() if not run.successor]):
            return
        store = runs[0].store
        try:
            found = _successors(store, [run.call for run in runs])
            for run, successor in zip(runs, found, strict=True):
                run.successor = successor
        except BackendUnavailable:
            pass  # The renewals report an outage.
        finally:
            store.renewer.once(self._look, _INTERVAL)


def _announce(call: Outgoing) -> None:
    link, name = call.store.gate.lines.link, latest.name_of(call.keys[0], call.peers)
    (last,) = latest.later_than(link, [(name, 0)]) if call.has_id else [None]
    if not (last and holder_of(last).task_id == call.header.id):  # Beat may repeat a tick.
        latest.announce(link, name, Caller(call.task_name, call.header.id), call.header.order)


def _record_of(call: Call) -> Name:
    return latest.name_of(call.key, call.peers)


def _may_be_cancelled(call: Call) -> bool:
    return bool(call.options.policy.cancels and call.header.order)


def _is_nested(call: Call) -> bool:
    """It enters a key that its caller holds, and so is a part of that run."""
    return call.local and any(held.name == Name(call.key) for held in current_scope().held())


def _successors(store: Store, calls: list[Call]) -> list[Tenure | None]:
    """Another delivery of a call may have given it a later order, but does not succeed it."""
    asked = [(_record_of(call), call.header.order) for call in calls]
    found = zip(calls, latest.later_than(store.gate.lines.link, asked), strict=True)
    return [None if later and call.has_my_id(later) else later for call, later in found]


def _refusal(call: Call, successor: Tenure) -> Busy:
    reason = f"a later call, {holder_of(successor).task_id or '(direct)'}, takes key {call.key!r}"
    return Busy(call.own[0], [successor], reason=reason, is_superseded=True)
