"""Runs writers and their tasks one request at a time, in an order that a seed decides, and kills some of them."""

import contextvars
import pickle
import threading
from concurrent.futures import Executor, Future

_actor = contextvars.ContextVar("actor", default=None)


class Killed(BaseException):
    """Raised by every request of an actor from its death on, so that it can clear nothing up."""


class Actor:
    """A thread that stands for a process. It runs only between being given a turn and its next request."""

    def __init__(self, stage, work):
        self.stage = stage
        self.priority = stage.random.random()
        self.turn = threading.Semaphore(0)
        self.is_killed = self.is_blocked = self.changes_next = False
        self.outcome = Future()
        threading.Thread(target=self._run, args=(work,), daemon=True).start()

    def _run(self, work):
        _actor.set(self)
        self.turn.acquire()
        try:
            self.outcome.set_result(work())
        except BaseException as error:
            self.outcome.set_exception(error)
        self.stage.back.release()


def pause(changes=False, is_blocked=False):
    """Before each request. `changes` says that it may change what a reader sees."""
    actor = _actor.get()
    if actor is None:
        return
    if not actor.is_killed:
        actor.changes_next, actor.is_blocked = changes, is_blocked
        actor.stage.back.release()
        actor.turn.acquire()
    if actor.is_killed:
        raise Killed


def current_actor():
    return _actor.get()


def give_way():
    """As a process that polls does."""
    if actor := _actor.get():
        actor.priority = min(other.priority for other in actor.stage.actors) - 1
    pause()


def paused(call, changes):
    """`changes(*arguments)` tells `pause` about the call."""

    def request(*arguments, **options):
        if _actor.get() is not None:
            pause(changes(*arguments))
        return call(*arguments, **options)

    return request


class Stage:
    """The actor of highest priority runs. Now and then it drops to the lowest, and so is delayed until all are done."""

    def __init__(self, random):
        self.random = random
        self.delay_rate = random.choice([0.03, 0.1, 0.3])
        self.kill_rate = random.choice([0, 0.01, 0.03])
        self.actors = []
        self.back = threading.Semaphore(0)

    def start(self, work):
        self.actors.append(Actor(self, work))
        return self.actors[-1]

    def run(self, after_each_turn):
        """`after_each_turn` is told whether that turn may have changed what a reader sees."""
        while living := [actor for actor in self.actors if not actor.outcome.done()]:
            ready = [actor for actor in living if not actor.is_blocked]
            assert ready, "each waits for another"
            actor = max(ready, key=lambda actor: actor.priority)
            if self.random.random() < self.delay_rate:
                actor.priority = min(other.priority for other in living) - self.random.random()
                continue
            actor.is_killed = self.random.random() < self.kill_rate
            changes = actor.changes_next and not actor.is_killed
            actor.turn.release()
            assert self.back.acquire(timeout=60)
            if not actor.is_blocked or actor.outcome.done():
                for other in living:
                    other.is_blocked = False
            after_each_turn(changes)


class UnreliableCluster(Executor):
    """Runs each task twice, as actors, and takes the first result. `tasks` has copies, to run again much later."""

    def __init__(self, stage):
        self.stage = stage
        self.tasks = []

    def submit(self, call, *arguments):
        copy = pickle.dumps((call, arguments))

        def task():
            call, arguments = pickle.loads(copy)
            return call(*arguments)

        self.tasks.append(task)
        outcomes = [self.stage.start(task).outcome for _ in range(2)]
        while not any(outcome.done() for outcome in outcomes):
            pause(is_blocked=True)
        first = next(outcome for outcome in outcomes if outcome.done())
        if isinstance(first.exception(), Killed):
            first = Future()
            first.set_exception(ConnectionError("the worker was lost"))
        return first
