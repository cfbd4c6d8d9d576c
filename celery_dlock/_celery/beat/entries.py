"""What an entry's schedule says. The scheduler is asked, so any kind of schedule will do."""

from collections.abc import Callable
from datetime import datetime, timezone
from functools import cached_property

from celery import schedules
from celery.beat import ScheduleEntry
from celery.utils.time import maybe_make_aware

from celery_dlock._celery.beat import record
from celery_dlock._celery.internals import beat as internals
from celery_dlock._core.ids import digest

#: A scheduler's ``is_due``: whether the entry is due, and the seconds until it is due next.
IsDue = Callable[[ScheduleEntry], tuple[bool, float]]


class Entry:
    """A `ScheduleEntry`, with Unix times on this beat's clock."""

    def __init__(self, app_name: str | None, entry: ScheduleEntry, is_due: IsDue) -> None:
        self.name, self.task = str(entry.name), entry.task
        self.key = record.key_of(app_name, entry.name)
        self._entry, self._is_due = entry, is_due

    @property
    def now(self) -> float:
        return maybe_make_aware(self._entry.default_now()).timestamp()

    @property
    def last_run(self) -> float:
        return maybe_make_aware(self._entry.last_run_at or self._entry.default_now()).timestamp()

    def rewind(self, moment: float) -> None:
        """Make the last run no later than this."""
        if moment < self.last_run:
            self._entry.last_run_at = self._as_datetime(moment)

    @cached_property
    def schedule(self) -> str:
        """The same in every beat, until the schedule is edited or a one-off is enabled again."""
        schedule = self._entry.schedule
        has_repr = type(schedule).__repr__ is not object.__repr__
        text = repr(schedule) if has_repr else type(schedule).__name__
        return digest(text + internals.one_off_revision(self._entry))

    @property
    def is_one_off(self) -> bool:
        return bool(internals.one_off_revision(self._entry))

    @property
    def is_crontab(self) -> bool:
        return isinstance(self._entry.schedule, schedules.crontab)

    @property
    def interval(self) -> float | None:
        """The period, if only elapsed time counts. ``None`` if the ticks are at set times."""
        schedule = self._entry.schedule
        if not isinstance(schedule, schedules.schedule):
            return None
        # A relative interval is rounded to the minute, hour or day. A subclass has its own rules.
        is_rounded = schedule.relative and schedule.seconds >= 60
        is_plain = type(schedule).is_due is schedules.schedule.is_due
        return schedule.seconds if is_plain and not is_rounded else None

    @property
    def until_next(self) -> float:
        """Seconds until the next tick, if one were sent now."""
        return float(self._ask(self.now)[1] or 0)

    @property
    def ignores_last_run(self) -> bool:
        """As a clocked schedule does, which is due for ever once its time has come."""
        return self.is_due_after(self.now + 3600)

    def is_due_after(self, last_run: float) -> bool:
        return self._ask(last_run)[0]

    def _ask(self, last_run: float) -> tuple[bool, float]:
        return self._is_due(internals.altered(self._entry, last_run_at=self._as_datetime(last_run)))

    def _as_datetime(self, moment: float) -> datetime:
        """In the form that the scheduler uses. A naive time is UTC."""
        zone = self._entry.default_now().tzinfo
        return datetime.fromtimestamp(moment, zone or timezone.utc).replace(tzinfo=zone)
