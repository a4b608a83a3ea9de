"""The event loops on which async scorers run.

A loop lasts as long as its process, as an async client stays tied to the first that it sees. It
has its own thread, since the caller's may be running a loop already, as a notebook's is. One is
enough, until a scorer blocks it by calling a reward function. That call takes the next.
"""

import asyncio
import contextlib
import functools
import os
import threading
from collections.abc import Awaitable
from concurrent import futures

_DEEPEST = 64
_PATIENCE = 2.0  # seconds in which a loop that is not blocked will have answered
_DEADLOCK = 60.0  # and in which one that is only busy will have


class _Loop:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        # Threads start on demand. With few, nested to_thread calls would wait for each other's.
        # The class is looked up now, as TruLens replaces it, and asyncio accepts only the latest.
        self.loop.set_default_executor(futures.ThreadPoolExecutor(4096))
        self.users: set[Waiter] = set()
        self.blockers: set[Waiter] = set()
        self.thread = threading.Thread(target=self._serve, name="polgrad-rewards", daemon=True)
        self.thread.start()

    def _serve(self) -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # they reach the caller too
                self.loop.run_forever()

    def answers(self, seconds: float) -> bool:
        answered = threading.Event()
        self.loop.call_soon_threadsafe(answered.set)
        return answered.wait(seconds)

    def is_free(self) -> bool:
        """A scorer may also block a loop unannounced, by waiting for the thread that asks."""
        return not self.blockers and (not self.users or self.answers(_PATIENCE))


@functools.cache
def _loops(process: int) -> dict[int, _Loop]:
    return {}


_starting = threading.Lock()


class Waiter:
    """Within one call of a reward function, awaits all of its rows on one loop."""

    def __init__(self) -> None:
        self._choosing = threading.Lock()
        self._chosen: _Loop | None = None
        self._is_guest = False  # whether another call, which may come to wait for us, was there
        with _starting:
            self._loops = _loops(os.getpid())

    def __enter__(self) -> "Waiter":
        for loop in list(self._loops.values()):
            if loop.thread is threading.current_thread():
                loop.blockers.add(self)
        return self

    def __exit__(self, *error: object) -> None:
        for loop in list(self._loops.values()):
            loop.blockers.discard(self)
            loop.users.discard(self)

    def __call__(self, pending: Awaitable[object]) -> object:
        async def wait() -> object:
            return await pending

        with self._choosing:
            loop = self._chosen = self._chosen or self._choose(pending)
        future = asyncio.run_coroutine_threadsafe(wait(), loop.loop)
        while self._is_guest and not futures.wait([future], _PATIENCE).done:
            if not loop.answers(_DEADLOCK) and not loop.blockers and future.cancel():
                raise TimeoutError(
                    f"an async scorer has blocked the event loop for {_DEADLOCK:g} seconds, "
                    "perhaps waiting for this call; have it await asyncio.to_thread(...) instead"
                )
        return future.result()

    def _choose(self, pending: Awaitable[object]) -> _Loop:
        for depth in range(_DEEPEST):
            with _starting:
                loop = self._loops[depth] = self._loops.get(depth) or _Loop()
            if loop.is_free():
                self._is_guest = bool(loop.users)
                loop.users.add(self)
                return loop
        if asyncio.iscoroutine(pending):
            pending.close()
        raise RecursionError(
            f"async scorers call reward functions over {_DEEPEST} deep; await the scorers directly"
        )
