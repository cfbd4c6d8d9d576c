"""Puts facts into words, for the command and the page alike."""

import time
from datetime import datetime, timezone

from celery_dlock._admin.facts import Break, Override, Pace, Usage, Waiting
from celery_dlock._admission.waiter import Waiter
from celery_dlock._core.needs import Need
from celery_dlock._holder import Holder

_STATES = {
    "blocking": "blocks in its own process",
    "retrying": "tries again from the broker",
    "woken": "woken, and not yet started",
    "running": "running, and keeps its place until it ends",
    "away": "out of line",
}
OVERDUE = "Its lease is no longer being renewed"
_TIMERS = {
    "countdown": "the countdown of its retry",
    "debounce": "the end of its debounce",
    "retry": "the retry of the call that it joins",
}


def escape(text: str) -> str:
    """A key or a task id is a user's text, and must not steer a terminal or hide a part."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def duration(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{seconds:.1f}s"


def age(since: float) -> str:
    return duration(max(time.time() - since, 0))


def moment(at: float) -> str:
    return datetime.fromtimestamp(at, timezone.utc).strftime("%Y-%m-%d %H:%M:%S UTC")


def call(who: Holder | Waiting | Break) -> str:
    if isinstance(who, Waiting) and who.state == "unreadable":
        return f"entry {who.entry}, which can't be read"
    return (who.task_name or "a Lock") + (f"[{who.task_id}]" if who.task_id else "")


def holder(who: Holder) -> str:
    worker = f", worker {who.worker}" if who.worker else ""
    overdue = f". {OVERDUE}" if who.overdue else ""
    return f"{who}{worker}, for {age(who.since)}, {duration(who.expires_in)} left{overdue}"


def waiter(who: Waiting, key: str) -> str:
    waited = [f"for {age(who.since)}"] if who.since and who.state != "running" else []
    return ", ".join([call(who), *waited, *remarks(who, key), *filter(None, [trouble(who)])])


def remarks(who: Waiting, key: str) -> list[str]:
    """What sets it apart from a parked call that needs only this key."""
    said = [_STATES[who.state]] if who.state in _STATES else ["ordered"] * who.is_ordered
    said += ["joins the running call"] * who.joins
    said += [f"queue {who.queue}"] if who.queue else []
    said += [f"priority {who.priority}"] if who.priority else []
    said += [f"group {who.tenant}"] if who.tenant else []
    said += [f"items {who.stored.items}"] if who.stored and who.stored.items else []
    if who.stored and who.stored.not_before > time.time() * 1e6:
        said.append(f"waits for {need(timer_of(who.stored))}")
    for each in (each for each in who.needs if each.key == key):
        said += [f"cost {each.cost}"] if each.cost != 1 else []
        if each.kind == "shared":
            said.append("as a reader")
        elif each.kind == "unpaused":
            said.append(f"waits for {need(each)}")
    if others := [need(each) for each in who.needs if each.key != key and each.kind != "timer"]:
        more = f" and {len(others) - 3} more" if len(others) > 3 else ""
        said.append(f"also needs {', '.join(others[:3])}{more}")
    return said


def trouble(who: Waiting) -> str:
    if who.trouble == "unknown_task":
        return f"no worker of queue {who.queue} knows the task {who.task_name}"
    return f"no worker is picking up the message from queue {who.queue}" if who.trouble else ""


def timer_of(waiter: Waiter) -> Need:
    """The time that it waits for, apart from its needs."""
    is_retry = waiter.is_ordered and waiter.not_before
    return Need(waiter.home.key, "timer", "countdown" if is_retry else "debounce")


def need(what: Need) -> str:
    match what.kind:
        case "shared":
            return f"key {what.key} as a reader"
        case "rate":
            starts = f"{what.cost} starts of " if what.cost != 1 else ""
            numbers = frequency(what.seconds, what.limit) if what.limit else "0"
            return f"{starts}rate {what.key} ({numbers})"
        case "quota":
            return f"{what.cost} of quota {what.key} ({what.limit} in {duration(what.seconds)})"
        case "unpaused":
            return f"the end of the pause of {what.key}"
        case "timer":
            return _TIMERS.get(what.facet.partition(".")[0], "a timer")
    if what.limit == what.cost == 1:
        return f"key {what.key}"
    return f"{'one' if what.cost == 1 else what.cost} of {what.limit} slots of {what.key}"


def frequency(interval: float, burst: int) -> str:
    units = ((1, "s"), (60, "m"), (3600, "h"))
    fitting = (
        f"{length / interval:.4g}/{unit}" for length, unit in units if 0 < interval <= length
    )
    return next(fitting, f"one in {duration(interval)}") + (f", burst {burst}" if burst > 1 else "")


def pace(rate: Pace) -> str:
    if rate.burst == 0:
        return "0, so no call starts"
    numbers = f"{frequency(rate.interval, rate.burst or 1)}, " if rate.interval else ""
    return numbers + (
        f"next start due in {duration(rate.next_in)}" if rate.next_in else "not used up"
    )


def usage(of: Usage) -> str:
    limit = "" if of.limit is None else f" of {of.limit:,}"
    period = f" in the last {duration(of.per)}" if of.per else ""
    closed = ", so no call starts" if of.limit == 0 else ""
    return f"{of.taken:,}{limit} taken{period}{closed}"


def override(set: Override) -> str:
    number = frequency(set.per / set.number, 1) if set.per and set.number else f"{set.number:.13g}"
    return f"{number}, set at {moment(set.since)}"


def remembered(run: Holder) -> str:
    left = duration(run.expires_in)
    return f"{call(run)} succeeded at {moment(run.since)}. No equal call runs for {left}"


def broken(record: Break) -> str:
    return f"by {record.user} on {record.host} at {moment(record.at)}, held by {call(record)}"
