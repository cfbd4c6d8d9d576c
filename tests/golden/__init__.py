"""Golden traces: what the package does in each of many scenarios, step by step.

`python -m tests.golden` records `scenarios/NAME.py` into `traces/NAME.txt`, and the test fails if
a new recording differs. Record again only when you mean to change behaviour, and read the diff.

A line starts with the simulated time in seconds, if that has moved. Then comes one of these:

    >         a step of the scenario
    publish   a message that reached the broker, with its `dlock` header in braces
    body      the task's body starts
    result    a write to the result backend, or a read
    signal    an event, as the package's signals carry it
    log       a warning or an error that is not one of those events

After a `|` comes what happened next, if it is brief: what a call returns, or the worker's
acknowledgement and its events for monitors. Requests to the store are left out, so the traces stay
the same when only those change.

Random values are named in the order in which
they appear, as in `call-1` and `entry-2`. Every random pause has its greatest length.
"""
