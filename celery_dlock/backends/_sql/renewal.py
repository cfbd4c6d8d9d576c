"""Renews many leases with one statement to read their rows, and one to write them."""

import secrets
from collections.abc import Mapping, Sequence

from celery_dlock.backends._record import Record
from celery_dlock.backends._sql.statements import Run, Value

#: The cost of the UPDATE grows with the square of this.
RENEWAL_BATCH = 100


def listed(values: dict[str, Value], stem: str, items: Sequence[Value]) -> list[str]:
    """Add the items to a statement's values, and return their placeholders."""
    values.update((f"{stem}{index}", item) for index, item in enumerate(items))
    return [f":{stem}{index}" for index in range(len(items))]


def swap_all(run: Run, records: Mapping[str, Record], versions: Sequence[str]) -> bool:
    """Store the records, by digest, in those rows that still have their versions.

    Returns whether all of them had.
    """
    values: dict[str, Value] = {"version": secrets.token_hex(16)}
    digests = listed(values, "digest", list(records))

    def by_row(stem: str, items: Sequence[Value]) -> str:
        pairs = zip(digests, listed(values, stem, items), strict=True)
        return f"CASE digest {' '.join(f'WHEN {row} THEN {item}' for row, item in pairs)} END"

    texts = by_row("record", [record.dump() for record in records.values()])
    ends = by_row("expires", [record.end * 1000 for record in records.values()])
    # No row ever gets a version that it or another row had earlier, so one list will do.
    statement = (
        f"UPDATE dlock_leases SET record = {texts}, expires = {ends}, version = :version "
        f"WHERE digest IN ({', '.join(digests)}) "
        f"AND version IN ({', '.join(listed(values, 'was', versions))})"
    )
    return run(statement, None, **values).changed == len(records)
