"""Units of work, done in this process or by Ray actors. An actor lives as long as the pool, and so do its caches."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from pydantic import Field

from entrance_lens import progress
from entrance_lens.errors import InputError
from entrance_lens.settings import Settings

RESTARTS = 3
T = TypeVar("T")
R = TypeVar("R")


class Resources(Settings):
    """Where the work is done. It changes no result beyond rounding."""

    workers: int | None = Field(default=None, ge=1, le=4096)
    """Ray actors. With a `ray_address`, the default is one for each GPU, or on CPUs as many as fit."""
    ray_address: str | None = None
    threads: int | None = Field(default=None, ge=1, le=1024)
    """For each worker, 1 by default. Without workers, torch's own default."""

    @property
    def uses_ray(self) -> bool:
        return bool(self.workers or self.ray_address)

    def choose_threads(self) -> int:
        import torch

        return self.threads or (1 if self.uses_ray else torch.get_num_threads())


@dataclass
class Pool:
    """Ray starts only when there is work."""

    resources: Resources
    threads: int
    gpu: bool
    cleanup: ExitStack
    actors: Sequence[Any] = ()
    tally: Any = None
    """An actor that adds up the workers' sampling, for the progress bar."""

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> Iterator[tuple[T, R]]:
        """In the order in which they finish. A worker that dies is replaced, and its item is done again."""
        if not self.resources.uses_ray or not items:
            yield from ((item, function(item)) for item in items)
            return
        self.actors = self.actors or self._start()
        import ray

        waiting = list(reversed(items))
        idle = list(self.actors)
        running: dict[Any, tuple[Any, T]] = {}
        while waiting or running:
            while waiting and idle:
                actor = idle.pop(0)
                item = waiting.pop()
                running[actor.call.remote(function, item, self.tally)] = actor, item
            finished, _ = ray.wait(list(running), timeout=progress.RELAY_SECONDS)
            progress.sampled(*ray.get(self.tally.take.remote()))
            if not finished:
                continue
            actor, item = running.pop(done := finished[0])
            idle.append(actor)
            try:
                yield item, ray.get(done)
            except ray.exceptions.RayTaskError as error:
                raise error.cause if isinstance(error.cause, InputError) else error from None
            except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError):
                raise InputError(
                    f"A worker died {RESTARTS + 1} times, most likely for lack of memory. What was finished is kept; "
                    "run the same command again with fewer --workers."
                ) from None

    def _start(self) -> list[Any]:
        address = self.resources.ray_address
        workers = self.resources.workers
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        if not address:  # Despite its name, this keeps Ray on the loopback interface on every system.
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        import ray

        if not ray.is_initialized():
            local = {} if address else {"num_cpus": (workers or 1) * self.threads, "include_dashboard": False}
            try:
                ray.init(address or "local", logging_level="ERROR", log_to_driver=False, **local)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise InputError(f"Ray did not start at '{address or 'local'}': {str(error).strip()[:200]}") from None
            self.cleanup.callback(ray.shutdown)
        held = ray.cluster_resources()
        room = int(min(held.get("CPU", 0) // self.threads, held.get("GPU", 0) if self.gpu else float("inf")))
        if room < (workers or 1):
            each = f"{self.threads} CPUs{' and a GPU' if self.gpu else ''}"
            raise InputError(f"Ray has room for {room} workers of {each} each. Lower --workers or --threads.")
        kind = ray.remote(
            num_cpus=self.threads, num_gpus=int(self.gpu), max_restarts=RESTARTS, max_task_retries=RESTARTS
        )(_Worker)
        self.tally = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(progress.Tally).remote()
        actors = [kind.remote(self.threads, Path.cwd()) for _ in range(workers or room)]
        for actor in (*actors, self.tally):
            self.cleanup.callback(ray.kill, actor)
        return actors


class _Worker:
    def __init__(self, threads: int, folder: Path) -> None:
        self.threads = threads
        self.folder = folder

    def call(self, function: Callable[[T], R], item: T, tally: Any) -> R:
        """The tally comes with each call, since Ray logs an error if an actor that restarts is made with a handle."""
        import torch

        if not self.folder.is_dir():
            raise InputError(f"A worker cannot see {self.folder}. All nodes must share the file system.")
        os.chdir(self.folder)
        torch.set_num_threads(self.threads)
        with progress.silenced(), progress.relayed(tally.sampled.remote):
            return function(item)


@contextmanager
def on_threads(count: int) -> Iterator[None]:
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def open_pool(resources: Resources, threads: int, *, gpu: bool) -> Iterator[Pool]:
    with on_threads(threads), ExitStack() as cleanup:
        yield Pool(resources, threads, gpu, cleanup)


def require_ray(resources: Resources) -> None:
    if resources.uses_ray and not find_spec("ray"):
        raise InputError("Workers need the ray extra. In a clone, run: pip install '.[ray]'")
