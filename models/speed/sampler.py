"""Where a fit's time goes, from a look at the call stack every few milliseconds."""

import signal
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType

from pyro_crl._inference.training import train
from pyro_crl._inference.workers import spread

INTERVAL = 0.02  # seconds
# All that runs under the first of these on the stack is of its kind. A backward pass is one call, so the small part of
# it that goes through Pyro's sums counts as the networks'.
WHOLE = {
    "torch._tensor.backward": "networks",
    "pyro_crl._inference.optimiser": "optimiser",
    "pyro_crl._inference.initialise.bfgs": "search",
    "pyro_crl._inference.laplace": "search",
    "pyro_crl._inference.graphs": "search",
    "joblib": "workers",
}
# Failing that, the innermost of these decides. Pyro's distributions are thin, and count towards their caller.
INNERMOST = {
    "pyro.infer": "Pyro",
    "pyro.poutine": "Pyro",
    "pyro.primitives": "Pyro",
    "pyro_crl._model.program": "Pyro",
    "pyro_crl._model": "networks",
    "pyro_crl._inference.initialise.warmup.loss": "networks",
    "pyro_crl._inference.initialise.ordered": "networks",
    "pyro_crl._inference.initialise.reduce.log_error": "networks",
}


@dataclass
class Profile:
    """Seconds by stage and by kind of work, and the steps of each stage."""

    stages: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    kinds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    steps: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))


@contextmanager
def sampling() -> Iterator[Profile]:
    profile, then, last_step, looking = Profile(), time.perf_counter(), 0, False

    def look(_: int, top: FrameType | None) -> None:
        nonlocal then, last_step, looking
        if looking:  # on a busy machine the next signal can interrupt this handler
            return
        looking = True
        frames, now = [frame for frame, _ in traceback.walk_stack(top)], time.perf_counter()
        loop = next(
            (frame.f_locals for frame in frames if frame.f_code in (train.__code__, spread.__code__)), None
        )
        stage = loop["stage"].name.partition(",")[0] if loop else "between stages"
        step = loop.get("step", 0) if loop else 0  # the steps of other processes are not seen
        profile.steps[stage] += step - last_step * (step >= last_step)
        profile.stages[stage] += now - then
        profile.kinds[_kind(frames)] += now - then
        then, last_step, looking = now, step, False

    former = signal.signal(signal.SIGALRM, look)
    signal.setitimer(signal.ITIMER_REAL, INTERVAL, INTERVAL)
    try:
        yield profile
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, former)


def _kind(frames: list[FrameType]) -> str:
    names = [f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" for frame in frames]
    kinds = (
        kind
        for table in (WHOLE, INNERMOST)
        for name in names
        for start, kind in table.items()
        if name.startswith(start)
    )
    return next(kinds, "other")
