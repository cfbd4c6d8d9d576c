"""Interleaved rounds, reported as a median ratio with its spread."""

import statistics
import time
from collections.abc import Callable, Mapping

import psutil

#: Does the work once, and returns how many seconds it took.
Trial = Callable[[], float]


def timed(work: Callable[[], object], times: int) -> Trial:
    """A trial that gives the time of one call."""

    def trial() -> float:
        started = time.perf_counter()
        for _ in range(times):
            work()
        return (time.perf_counter() - started) / times

    return trial


def compare(title: str, trials: Mapping[str, Trial], rounds: int) -> None:
    """The first trial is the baseline. The order rotates, so drift falls on all alike."""
    names = list(trials)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(-1, rounds):  # One round to warm up.
        for offset in range(len(names)):
            name = names[(turn + offset) % len(names)]
            took = trials[name]()
            if turn >= 0:
                times[name].append(took)
    print(f"\n{title} ({rounds} rounds: median ratio, quartiles, median time)")
    for name in names:
        ratios = [own / base for own, base in zip(times[name], times[names[0]], strict=True)]
        low, middle, high = statistics.quantiles(ratios, method="inclusive")
        took = statistics.median(times[name]) * 1000
        print(f"  {name:<34}{middle:6.2f}  ({low:.2f} to {high:.2f}) {took:10.3f} ms", flush=True)


def resident(pid: int) -> float:
    """Megabytes of memory, for a process and its children."""
    main = psutil.Process(pid)
    return float(sum(process.memory_info().rss for process in [main, *main.children()]) / 1e6)
