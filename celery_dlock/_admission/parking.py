"""A call that can't start takes its place in line. Nothing here asks the store."""

from celery_dlock._admission import arrival, changes, limits, rules, state, transitions
from celery_dlock._admission.arrival import Request
from celery_dlock._admission.rules import Lack, Standing
from celery_dlock._admission.state import View
from celery_dlock._admission.transitions import Move
from celery_dlock._admission.waiter import OTHERS, Waiter, waiter_in
from celery_dlock._core.needs import UNLIMITED
from celery_dlock.backends import Name
from celery_dlock.backends import _leases as leases
from celery_dlock.backends._step import Batch, First, Lacks, Load, Put, micros

#: Longer than a waiter goes without being parked anew.
_GROUPED_FOR = 2 * changes.LONGEST_STAY


def batches_for(
    request: Request, view: View, lead: float, message: str, due_in: float, room: int
) -> tuple[Waiter, list[Batch]]:
    """The last of the batches parks it, unless its line is full or its entry has changed."""
    waiter, stored = arrival.placed(request, view)._replace(lines=()), request.place.waiter
    if stored:
        view.apply(changes.turn_ended(stored))
    elif _is_among_groups(waiter, view):
        waiter = waiter._replace(tenant=OTHERS)
    lacks, _ = rules.check(waiter, view, Standing(lead))
    lines = rules.lines_for(waiter, lacks or [Lack(waiter.stages[0])])
    waiter = changes.renewed(
        waiter, lines=lines, moved=waiter.moved or bool(stored and stored.turn)
    )
    guards = [changes.is_unchanged(stored) if stored else changes.is_absent(waiter)]
    guards += [Load(line, 0, room - 1) for line in lines if room < UNLIMITED and not stored]
    if request.marker and not waiter.misses:
        # Until its first miss it may start on a handed turn, with no look at its done marker. So no
        # copy of its message may have started since it was refused.
        guards += [Load(request.marker, 0, 0), Lacks(waiter.home, waiter.tag)]
    done = [*changes.removed(stored), *changes.turn_ended(stored)] if stored else []
    done += changes.stored(waiter, message, due_in) + arrival.asking(
        waiter, all_of_them=bool(stored)
    )
    batches = [Batch(guards, [*done, *_noting_group(waiter)])]
    if waiter.order:
        is_latest = Load(state.latest_of(waiter), 0, waiter.order)
        batches.insert(0, Batch([is_latest], [arrival.as_latest(waiter)]))
    return waiter, batches


def moves_if_late(request: Request, waiter: Waiter, view: View) -> list[Move]:
    """For a debounced call whose peer may have been woken since. Then its debounce begins anew."""
    if not arrival.inherits_deadline(request, waiter, view):
        return []
    ends = view.now + micros(min(request.debounce))
    anew = changes.renewed(waiter, first=view.now, not_before=ends)
    has_run = Load(state.last_run_of(waiter), waiter.first, rules.ANY)
    return [transitions.change(waiter, anew, has_run)]


def moves_if_first(waiter: Waiter, view: View, lead: float) -> list[Move]:
    """For a call that parks behind others of its group, which may have been woken since.

    Then it joins the next line in the same step, or a less urgent call could be woken before it.
    """
    moves, passes = list[Move](), list[Name]()
    for line in (need.line for need in waiter.stages if need.kind == "group"):
        if line not in waiter.lines:
            break
        passes.append(line)
        lacks, _ = rules.check(waiter, view, Standing(lead, passes=passes))
        following = next(need for need in waiter.stages if need.line not in passes)
        if (lines := rules.lines_for(waiter, lacks or [Lack(following)])) != waiter.lines:
            firsts = (First(each, waiter.id) for each in passes)
            moved = changes.renewed(waiter, lines=lines)
            moves.append(transitions.change(waiter, moved, *firsts))
            waiter = moved
    return moves


def _is_among_groups(waiter: Waiter, view: View) -> bool:
    """A call with one need and no key is in no group, and has a place of its own in the line.

    A backlog of those would let each group start one call for each pass. So they become a group.
    """
    need, *more = waiter.stages
    is_alone = need.declared and limits.has_number(need) and not (more or waiter.listener)
    return is_alone and bool(view[state.limits_of(need.key)].get(state.GROUPED))


def _noting_group(waiter: Waiter) -> list[Put]:
    """If it has a tenant or an order, or waits behind another call of its group."""
    is_behind = all(line.facet.startswith(("@group", "@peers")) for line in waiter.lines)
    if waiter.tenant == OTHERS or not (waiter.tenant or is_behind or waiter.is_ordered):
        return []
    keys = dict.fromkeys(x.key for x in waiter.needs if x.declared and limits.has_number(x))
    lasts = micros(_GROUPED_FOR)
    return [Put(state.limits_of(key), state.GROUPED, "", "", lasts) for key in keys]


def turn_lasts(waiter: Waiter, view: View) -> bool:
    """A call that has run on its turn and was requeued is still stored with that turn."""
    seen = [view[need.name] for need in waiter.needs if need.has_turns and waiter.turn]
    return any(not each.is_read or each.get(leases.id_of(waiter.turn)) for each in seen)


def lines_to_advance(before: Waiter | None, waiter: Waiter, view: View) -> list[Name]:
    """Behind another waiter, a look would only race with the process that serves the line."""

    def is_served(line: Name) -> bool:
        front = next(filter(None, map(waiter_in, view[line].front(1, 0))), waiter)
        has_old_numbers = front.task_name == waiter.task_name and any(
            mine[:3] == theirs[:3] and mine[3:5] != theirs[3:5]
            for mine in waiter.needs
            for theirs in front.needs
        )
        return front.id != waiter.id and not has_old_numbers

    lines = [need.line for need in waiter.stages if need.line in waiter.lines or need.declared]
    lines = [line for line in lines if not is_served(line)]
    lines += [waiter.peer_line] if waiter.order else []
    return [*lines, *before.lines, *changes.lines_freed_by(before)] if before else lines
