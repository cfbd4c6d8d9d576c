"""How a message holds the rest of its workflow."""

from collections.abc import Iterator, Mapping
from typing import Any

from celery.app.task import Context
from celery.canvas import Signature

#: A signature, or the dict that a serializer has made of one.
Node = Mapping[str, Any]


def parts_of(node: Node) -> list[Any]:
    """The signatures directly inside it, in the order in which they start."""
    if node.get("subtask_type") == "chord":
        return [*header_of(node), node["kwargs"]["body"]]
    return list(node["kwargs"]["tasks"]) if node.get("subtask_type") in ("chain", "group") else []


def header_of(node: Node) -> list[Node]:
    header = node["kwargs"]["header"]
    return list(header["kwargs"]["tasks"] if isinstance(header, dict) else header)


def calls_in(node: Node, *, in_header: bool = False) -> Iterator[tuple[Node, bool]]:
    """Each single task, and whether it is in the header of a chord within ``node``."""
    kind = node.get("subtask_type")
    if kind not in ("chain", "group", "chord"):
        yield node, in_header
    parts = parts_of(node)
    for part in filter(None, parts):
        yield from calls_in(
            part, in_header=in_header or (kind == "chord" and part is not parts[-1])
        )


def rest_of_chain(request: Context, protocol: int) -> Iterator[tuple[Node, bool]]:
    """As `calls_in`. Protocol 1 has no chains, and links each task to the next."""
    links: list[Any] = list(request.chain or ())
    for link in reversed(links):
        yield from calls_in(link)
    links = list(request.callbacks or ()) if protocol == 1 else []
    while links:
        yield from calls_in(link := links.pop())
        links += link["options"].get("link") or ()


def request_for(node: Node, *, in_chord: bool) -> Context:
    """Enough of a request for a result backend to store the result of a call that was not sent."""
    options = node["options"]
    own = {"id": options.get("task_id"), "group": options.get("group_id"), "chain": None}
    return Context({**node, **options, **own, "chord": options.get("chord") if in_chord else None})


def carried_by(body: object) -> Iterator[Node]:
    """Every signature, at any depth, that is to follow a message with this body."""
    match body:
        case (args, _, {"chain": chain, "chord": chord}):
            # The task that polls for a chord has the chord's body as an argument.
            nodes = [*(chain or ()), chord, *(x for x in args if isinstance(x, Signature))]
        case _:
            return
    while nodes:
        if (node := nodes.pop()) is not None:
            yield node
            options = node["options"]
            nodes += [*parts_of(node), *(options.get("chain") or ()), options.get("chord")]
