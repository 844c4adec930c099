"""Gives the user's asyncio tasks an order that does not depend on timing: that in which the program starts them."""

import asyncio
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

Place = tuple[int, ...]  # places compare as if each task had run to its end when it was started

tick = itertools.count().__next__  # a clock that tells only what came first


@dataclass
class _Node:
    owner: object
    place: Place
    counter: Iterator[int] = field(default_factory=itertools.count)
    started: int = field(default_factory=tick)


_nodes: WeakKeyDictionary["asyncio.Task[Any] | None", _Node] = WeakKeyDictionary()


def track(owner: object) -> None:
    """Keep track of the running task, and of all the tasks that descend from it."""
    asyncio.get_running_loop().set_task_factory(_create_task)
    _nodes[asyncio.current_task()] = _Node(owner, ())


def running_task() -> "asyncio.Task[Any] | None":
    """Return the caller's task, or None on a thread without an event loop."""
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None


def next_place(task: "asyncio.Task[Any] | None") -> Place:
    """Return the place of what a task does now. It is empty for a task that is not tracked."""
    node = _nodes.get(task) if task else None
    return (*node.place, next(node.counter)) if node else ()


def comes_after(place: Place, ended: int) -> bool:
    """Whether a call was the running task's own or a descendant's, or ended before that task began."""
    node = _nodes.get(task) if (task := running_task()) else None
    return node is None or place[: len(node.place)] == node.place or ended < node.started


async def cancel_all(owner: object) -> None:
    """Cancel an owner's tasks, and wait until they have cleaned up."""
    tasks = [task for task, node in list(_nodes.items()) if task and node.owner is owner]
    for task in tasks:
        if not task.cancelling():  # a second time would interrupt its clean-up
            task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _create_task(loop: asyncio.AbstractEventLoop, work: Any, /, **options: Any) -> Any:
    parent = asyncio.current_task(loop)
    task = asyncio.Task(work, loop=loop, **options)
    if place := next_place(parent):
        _nodes[task] = _Node(_nodes[parent].owner, place)
    return task
