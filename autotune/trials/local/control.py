"""The state and the requests that pass between a running trial and Ray's driver."""

import math
import threading
from collections import deque
from dataclasses import dataclass, field

_FARTHEST_STEPS = 1000


@dataclass(frozen=True)
class Rendezvous:
    """Where the nodes of a trial meet, and which of them this is."""

    nodes: int
    node_rank: int
    address: str
    port: int
    peers: tuple[str, ...] = ()  # Every address of every node.


@dataclass(frozen=True)
class State:
    """How far the ranks of one node have got."""

    seconds: float = 0.0
    ranks: int = 0
    slowest_step: int = 0
    fastest_step: int = 0
    step_seconds: float | None = None  # The median of the latest steps.
    mean_step_seconds: float | None = None  # After the first third of the steps so far.
    has_seen_enough: bool = False  # More steps would tell nothing.
    is_done: bool = False  # Every rank has reported, and stands still.


@dataclass
class Control:
    """Shared by two threads: the trial sets `state` and `log`, and its follower the rest."""

    state: State = State()
    log: deque[str] = field(default_factory=deque)  # Whole lines, redacted.
    stop_step: int | None = None
    end: threading.Event = field(default_factory=threading.Event)

    def take_log(self) -> str:
        return "".join(self.log.popleft() for _ in range(len(self.log)))


def stop_step(states: list[State], delay_seconds: float) -> int:
    """The first step that no rank will have passed when the word reaches it.

    A rank that went further than its peers would wait for them for ever.
    """
    if len(states) == 1 and states[0].ranks <= 1:
        return 1
    pace = min((state.step_seconds for state in states if state.step_seconds), default=math.inf)
    ahead = min(math.ceil(delay_seconds / pace), _FARTHEST_STEPS)
    return max(state.fastest_step for state in states) + 1 + max(ahead, 1)
