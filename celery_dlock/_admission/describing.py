"""A call, as the rules see it."""

from typing import Any

from celery_dlock._admission import changes
from celery_dlock._admission.waiter import UNSTAMPED, Waiter
from celery_dlock._base.values import LONGEST
from celery_dlock._core.call import Call
from celery_dlock.backends import Claim

#: The peers of a call under ``"join"``.
JOINERS = "join"


def waiter_for(call: Call, **more: Any) -> Waiter:
    """A direct or eager call has no message, and so none of what goes with one."""
    own, (task_name, task_id), header = call.own, call.caller, call.header
    if not call.local:
        more = {"id": call.entry, "rank": header.rank or UNSTAMPED, "misses": header.misses, **more}
        if call.is_replaceable:
            more |= {"peers": call.peers, "order": header.order}
        elif call.joins:
            more["peers"] = JOINERS
        elif call.options.collect:
            more |= _as_collected(call, call.options.collect.most)
    needs, ttl = (*own, *call.needs), call.options.ttl
    return Waiter(
        **{"id": "", **more},
        home=own[0].name,
        needs=needs,
        ttl=ttl,
        task_name=task_name or "",
        task_id=task_id or "",
        tag=call.tag,
        tenant=call.tenant,
    )


def _as_collected(call: Call, most: int) -> dict[str, object]:
    """Neither a retry is debounced, nor a call that has been woken."""
    options, header = call.options, call.header
    if not options.debounce or call.continues or header.turn or header.misses:
        return {"items": call.items}
    longest = min(options.debounce_max, LONGEST)
    return {"items": call.items, "quiet": options.debounce, "longest": longest, "enough": most}


def claim_for(call: Call, owner: str, replacing: str = "", **facts: object) -> Claim:
    return call.claim(owner, replacing, **facts, **changes.leases_beside(call.needs))
