"""Each thing that the checker may excuse, with the sentence of the manual that allows it."""

from enum import Enum


class Allowance(Enum):
    STALE_HOLDER = "overlap", "The first body then runs on beside the second."
    ACKNOWLEDGED_EARLY = "loss", "A killed worker can lose a message, as in plain Celery."
    POPPED = (
        "loss",
        "a Redis broker loses a message if it or the worker dies just as that is fetched",
    )
    FAILED_AT_SHUTDOWN = "failure", "Every call runs, or ends in a state that says why it did not."
    HIDDEN_STATE = "wrong state", "It then stores RETRY, perhaps after another copy has ended."
    NEVER_SENT = "unsent call", "A killed worker can lose a message, as in plain Celery."
    UNRECORDED = (
        "repeat",
        "The worker dies after the body has ended, but before it has stored the result.",
    )
    INTERRUPTED = (
        "repeat",
        "A task survives that only with `acks_late` and `reject_on_worker_lost`.",
    )
    START_NOT_REPORTED = (
        "repeat",
        "A call has waited, and its whole worker dies before the store has heard of its start.",
    )
    LEASE_EXPIRED = "repeat", "Its lease expires and the next call starts."
    LATE_COPY = "repeat", "The broker delivers a copy after the first run has ended."
    HOLDER_NOT_STARTED = "skip", "A call can be skipped for a holder whose body has not started."
    STALE_START = "inversion", "A frozen holder can't be stopped."
    RETRY_BY_BROKER = (
        "inversion",
        "Later calls can pass them until they reach a worker.",
        "the-line.md",
    )
    NOT_SENT = (
        "refusal",
        "`delay()` raises `BackendUnavailable`, and nothing is sent.",
        "the-line.md",
    )
    BROKER_DOWN = "refusal", "Every call runs, or ends in a state that says why it did not."

    def __new__(cls, what, sentence, page="guarantees.md"):
        member = object.__new__(cls)
        member._value_ = len(cls.__members__)  # Two may rest on the same sentence.
        member.what, member.sentence, member.page = what, sentence, page
        return member
