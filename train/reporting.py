"""What a user sees while a head trains."""

import time

from tqdm import tqdm

from hcompile.terminal import format_duration, say
from hcompile.train.descent import History
from hcompile.verify.tables import percentage

WARM_STEPS, TIMED_STEPS = 5, 20


class Reporter:
    """Moves the bar. If `verbose`, it also says how long the phase will take, and each mAP."""

    def __init__(self, phase: str, steps: int, bar: tqdm, verbose: bool) -> None:
        self.phase, self.steps, self.bar, self.verbose = phase, steps, bar, verbose
        self.times: list[float] = []

    def __call__(self, history: History) -> None:
        done = len(history.losses)
        if not self.times:  # it may have resumed
            self.bar.initial = self.bar.n = done - 1
        self.times.append(time.monotonic())
        self.bar.set_postfix(loss=f"{sum(history.losses[-1]):.3f}", refresh=False)
        self.bar.update()
        if len(self.times) == WARM_STEPS + TIMED_STEPS:
            left = (self.times[-1] - self.times[WARM_STEPS - 1]) / TIMED_STEPS * (self.steps - done)
            self._say(f"{self.steps:,} steps will take {format_duration(left)}")
        if done in history.maps:
            self._say(f"step {done:,}, validation mAP {percentage(history.maps[done])}%")

    def _say(self, text: str) -> None:
        if self.verbose:
            self.bar.clear()
            say(f"{self.phase}: {text}")
