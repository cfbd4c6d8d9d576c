"""A step: the one request in which a store checks, changes and reads several names at once.

Each name has a set of rows, in the order of ``(tier, at, id)``. Its *load* is the sum of their
weights. There are three kinds of name:

* A *record* has rows that end at their time ``at``. From then on they are gone for every purpose.
* A *list* has a facet that starts with ``@``. Its rows stay until they are deleted.
* An *index* is a list under the empty key. It has no load, and any step may write to it. So steps
  on different keys need not wait for each other there, and a guard on one of its rows is exact only
  against steps that share a key with this one.

A step is a sequence of batches, and then reads. Each batch is applied whole if all of its guards
hold, and otherwise not at all. It sees what the batches before it have changed. No other step comes
in between, and all of it happens at one time of the store's clock.

Nothing here costs more when a name has more rows, apart from the rows that it returns or that have
ended. Times are whole microseconds. Every number is below 2**53. Ids and owners are printable ASCII
of at most 255 characters, and ids are compared byte by byte. Data is ASCII of any length.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from celery_dlock.backends._contract import Name


class Row(NamedTuple):
    id: str
    #: Who has put it there. Guards compare it.
    owner: str
    data: str
    weight: int
    tier: int
    at: int
    #: The stamp of the batch in which its owner first put it.
    stamp: int
    #: The time of that batch.
    since: int
    renewed: bool = False


# Guards. Where ``owner`` is empty, any owner will do.


class Has(NamedTuple):
    name: Name
    id: str
    owner: str = ""


class Lacks(NamedTuple):
    name: Name
    id: str


class Load(NamedTuple):
    """The name's load is within these bounds."""

    name: Name
    least: int
    most: int


class First(NamedTuple):
    """After ``skip`` rows of a list comes the one with this id. With an empty id, none comes."""

    name: Name
    id: str
    skip: int = 0


class EndsWithin(NamedTuple):
    """A record has no such row, or its ``at`` is at most this far from now."""

    name: Name
    id: str
    micros: int


# Changes.


class Put(NamedTuple):
    """Store a row, in place of any with its id.

    If that one has the same owner, its ``stamp``, ``since`` and ``renewed`` stay.
    """

    name: Name
    id: str
    owner: str
    data: str
    at: int
    #: What to add to ``at``: the store's time, the batch's stamp, or nothing.
    base: Literal["now", "stamp", "zero"] = "now"
    weight: int = 1
    tier: int = 0


class Delete(NamedTuple):
    """Delete the row, if it is there and, where ``owner`` is given, has that owner."""

    name: Name
    id: str
    owner: str = ""


class Extend(NamedTuple):
    """Make a record's row last at least this long from now, if it is there and has this owner."""

    name: Name
    id: str
    owner: str
    micros: int
    #: Set its ``renewed`` too.
    renews: bool = True


class Push(NamedTuple):
    """Set a record's row to end ``micros`` after its present end, or after now plus ``lead``.

    The later of the two counts. The row gets this data. A new one has no owner, and weighs nothing.
    """

    name: Name
    id: str
    data: str
    micros: int
    lead: int = 0


class Spend(NamedTuple):
    """Add weight to a record, which it loses ``micros`` after the next multiple of ``grain``.

    The row's id is that multiple in decimal digits, so all that is spent within one grain shares a
    row. A new one has no owner and no data.
    """

    name: Name
    weight: int
    micros: int
    grain: int


class Notify(NamedTuple):
    """End the sleep of whoever listens for this id. A store with no wake-ups ignores it."""

    id: str


Guard = Has | Lacks | Load | First | EndsWithin
Change = Put | Delete | Extend | Push | Spend | Notify


class Batch(NamedTuple):
    guards: Sequence[Guard] = ()
    changes: Sequence[Change] = ()


class Read(NamedTuple):
    """Asks for a name's load and for some of its rows."""

    name: Name
    #: The row with this id. If it is empty: up to ``count`` rows, after the first ``skip``.
    id: str = ""
    count: int = 0  # type: ignore[assignment]
    skip: int = 0
    #: ``n`` to read only if the nth batch was applied, and ``-n`` only if it was not. From 1.
    when: int = 0


class Step(NamedTuple):
    batches: Sequence[Batch] = ()
    reads: Sequence[Read] = ()

    def names(self) -> Iterator[Name]:
        """Every name that it may touch, some of them more than once."""
        for guards, changes in self.batches:
            yield from (each.name for each in (*guards, *changes) if not isinstance(each, Notify))
        yield from (read.name for read in self.reads)


class Alone(NamedTuple):
    """The step of a holder that no one else is near. It is so common that a store may shorten it.

    It puts a row of weight 1 into an empty record, or deletes a row that is there. In both cases,
    some other names of its key must be empty. If it is not applied, it reads their first rows.
    """

    name: Name
    id: str
    owner: str
    others: Sequence[Name]
    data: str = ""
    #: For how long the row lasts. With 0 it is deleted.
    micros: int = 0

    @property
    def step(self) -> Step:
        name, id, owner, others, data, micros = self
        first: Guard = Load(name, 0, 0) if micros else Has(name, id, owner)
        change = Put(name, id, owner, data, micros) if micros else Delete(name, id, owner)
        batch = Batch([first, *(Load(other, 0, 0) for other in others)], [change])
        return Step([batch], [Read(each, count=3, when=-1) for each in (name, *others)])


class Found(NamedTuple):
    #: Always 0 for an index.
    load: int = 0
    rows: Sequence[Row] = ()


class Reply(NamedTuple):
    #: The store's time, as Unix time.
    now: int
    #: For each batch its stamp, or 0 if it was not applied. A stamp is above that of every earlier
    #: batch with a key in common, and above every fence that the store has ever given for such a
    #: key. Stamps of different keys rise with time too, as nearly as the store can tell.
    stamps: Sequence[int]
    #: For each read what it found, or ``None`` if it was not made.
    found: Sequence[Found | None]


def is_list(name: Name) -> bool:
    return name.facet.startswith("@")


def is_index(name: Name) -> bool:
    return not name.key and is_list(name)


def family_of(name: Name) -> str:
    """The facet, up to its first dot."""
    return name.facet.partition(".")[0]


def micros(seconds: float) -> int:
    return round(seconds * 1_000_000)
