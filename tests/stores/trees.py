"""What the waitlists of ZooKeeper and Consul must both do."""

from celery_dlock.backends import Name

KEY = Name("job")


def check_a_long_list(waitlist, monkeypatch):
    ids = [f"{number:02x}0" for number in range(32)]
    for number, id in reversed(list(enumerate(ids))):
        waitlist.park(KEY, id, b"", due=600, room=99, rank=1 + number * 2**14)
    children, listed = waitlist._children, []
    monkeypatch.setattr(waitlist, "_children", lambda path: listed.append(path) or children(path))
    assert [entry.id for entry in waitlist.first(KEY, 1)] == ids[:1]
    assert [len(children(path)) for path in listed] == [8, 4, 1]
    assert [entry.id for entry in waitlist.first(KEY, 9, skip=28)] == ids[28:]
    for id in ids:
        waitlist.remove(KEY, id)


def check_a_damaged_entry(waitlist, overwrite_a_with_7):
    for id in "ab":
        waitlist.park(KEY, id, b"", due=600, room=9)
    overwrite_a_with_7()
    assert waitlist.first(KEY, 1) == [("a", 0, b"7")]
    waitlist.remove(KEY, "a")
    assert [entry.id for entry in waitlist.first(KEY, 1)] == ["b"]
    assert waitlist.length(KEY) == 1
