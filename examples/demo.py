"""Five scenes on two real workers, each with a timeline of what happened. It needs no server."""

import argparse
import time
from typing import Any, NamedTuple

import stage

from celery_dlock import SingletonTask, Slots, signals

TTL = 2
WIDTH = 44
app = stage.make_app("demo")


def work(resource: str, label: str) -> None:
    with stage.using(resource, label):
        if label == "first":
            stage.pause(resource)
        time.sleep(0.3)


@app.task(base=SingletonTask, unique_on="resource", lock_ttl=TTL)
def refresh(resource: str, label: str) -> None:
    work(resource, label)


@app.task(base=SingletonTask, lock_key="{resource}", on_conflict="queue", lock_ttl=TTL)
def charge(resource: str, label: str) -> None:
    work(resource, label)


@app.task(
    base=SingletonTask,
    lock_key=[],
    lock_needs=[Slots("{resource}", 1)],
    lock_fair_by=lambda resource, label: label.split()[0],
    lock_ttl=TTL,
)
def render(resource: str, label: str) -> None:
    work(resource, label)


@signals.lock_conflict.connect
def note_conflict(event: signals.Event, **_: Any) -> None:
    stage.note("conflict", id=event.task_id)


class Call(NamedTuple):
    label: str
    worker: str
    sent: float
    result: Any


class Scene:
    """It opens with a run on worker A, which keeps the key until the scene ends."""

    def __init__(self, title: str, task: Any, resource: str) -> None:
        print(f"\n{title}", flush=True)
        self._task, self._resource = task, resource
        self._calls: list[Call] = []
        self._send("first", "A")
        stage.started(resource)

    def send(self, label: str, worker: str) -> None:
        """Returns once the call has been to the lock, so that calls get there in this order."""
        result = self._send(label, worker)
        stage.until(
            lambda: result.ready() or any(x["id"] == result.id for x in stage.notes("conflict")),
            f"the {label} call to reach the lock",
        )

    def end(self) -> None:
        stage.resume(self._resource)
        dead = {line["victim"] for line in stage.notes("kill")}
        stage.finish(*(call.result for call in self._calls if call.worker not in dead))
        self._draw()

    def _send(self, label: str, worker: str) -> Any:
        sent, result = time.time(), self._task.apply_async((self._resource, label), queue=worker)
        self._calls.append(Call(label, worker, sent, result))
        return result

    def _draw(self) -> None:
        runs = {run.label: run for run in stage.runs(self._resource)}
        origin = self._calls[0].sent
        span = max(run.end for run in runs.values()) - origin

        def column(moment: float) -> int:
            return round((moment - origin) / span * WIDTH)

        for label, worker, sent, result in self._calls:
            bar = " " * column(sent)
            if run := runs.get(label):
                bar = bar.ljust(column(run.start), ".").ljust(column(run.end), "#")
                verb = "ran" if result.ready() else "killed after"
                outcome = f"{verb} {run.end - run.start:.1f} s"
            else:
                bar += "x"
                outcome = "skipped" if result.state == "REVOKED" else repr(result.result)
            print(f"  {label:<7} on {worker} |{bar:<{WIDTH}}| {outcome}")
        print(f"{'0':>16}{f'{span:.1f} s':>{WIDTH + 1}}", flush=True)


def duplicates() -> None:
    scene = Scene("1. Duplicates of a running call are skipped", refresh, "index")
    for label, worker in [("second", "B"), ("third", "A"), ("fourth", "B")]:
        time.sleep(0.2)
        scene.send(label, worker)
    scene.end()


def long_task() -> None:
    scene = Scene(f"2. A task outlives its TTL of {TTL} s, and keeps its lock", refresh, "report")
    time.sleep(TTL * 1.5)
    scene.send("second", "B")
    scene.end()


def in_turn() -> None:
    scene = Scene("3. Calls that share a key are served in turn", charge, "account:7")
    for label, worker in [("second", "B"), ("third", "A"), ("fourth", "B")]:
        scene.send(label, worker)
    scene.end()


def tenants() -> None:
    scene = Scene("4. Tenants take turns: zeta does not wait for acme's backlog", render, "printer")
    for label in ["acme 1", "acme 2", "acme 3", "zeta 1", "zeta 2"]:
        scene.send(label, "B")
    scene.end()
    print("  They ran as:", ", ".join(run.label for run in stage.runs("printer")), flush=True)


def crash(cluster: stage.Stage) -> None:
    scene = Scene("5. Worker A is killed, and its lock comes free", charge, "account:8")
    scene.send("second", "B")
    time.sleep(0.5)
    cluster.kill("A")
    scene.end()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--broker", default="", help="use this redis:// URL as broker and store")
    broker = parser.parse_args().broker
    if broker and not broker.startswith(("redis://", "rediss://")):
        parser.error("--broker takes a URL such as redis://127.0.0.1:6379/0")
    with stage.Stage("demo", broker) as cluster:
        print(f"Starting workers A and B on {'Redis' if broker else 'filesystem:// and SQLite'}.")
        print("In the timelines:  # running   . waiting   x skipped", flush=True)
        cluster.start_workers("A", "B")
        duplicates()
        long_task()
        in_turn()
        tenants()
        crash(cluster)
        print()
        stage.refuse_overlaps()


if __name__ == "__main__":
    main()
