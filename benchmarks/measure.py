"""Interleaved rounds, and the Markdown tables that report them."""

import statistics
import time
from collections.abc import Callable, Mapping

#: Does the work once, and returns how many seconds it took.
Trial = Callable[[], float]


def timed(work: Callable[[], object], times: int = 1) -> Trial:
    """A trial that gives the time of one call."""

    def trial() -> float:
        started = time.perf_counter()
        for _ in range(times):
            work()
        return (time.perf_counter() - started) / times

    return trial


def interleaved(trials: Mapping[str, Trial], rounds: int) -> dict[str, list[float]]:
    """The order rotates, so drift falls on all alike."""
    names = list(trials)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for offset in range(len(names)):
            name = names[(turn + offset) % len(names)]
            times[name].append(trials[name]())
    return times


def ratio(times: list[float], baseline: list[float]) -> float:
    return statistics.median(own / base for own, base in zip(times, baseline, strict=True))


def compare(title: str, trials: Mapping[str, Trial], rounds: int) -> None:
    """The first trial is the baseline."""
    times = interleaved(trials, rounds)
    table(title, "ratio", "ms")
    for name, own in times.items():
        row(name, f"{ratio(own, next(iter(times.values()))):.2f}", ms(statistics.median(own)))


def ms(seconds: float) -> str:
    return f"{seconds * 1000:.3g}" if seconds < 0.1 else f"{seconds * 1000:,.0f}"


def table(*columns: str) -> None:
    print()
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
