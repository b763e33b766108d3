"""The one training loop. It knows nothing of the objective: that is the stage's."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from multicourse.config.training import MOST_SKIPS_IN_A_ROW
from multicourse.console import duration, is_closed, progress_bar, warn
from multicourse.errors import MulticourseError
from multicourse.train.engine import Snapshot
from multicourse.train.launcher import handling_stop_signals
from multicourse.train.stage import Metrics, finite_or_none
from multicourse.train.stepper import Stepper

EVALUATIONS = 5  # in a run without --eval-every
TRAINED_PER_EVALUATED = 3  # tokens. An evaluation has no backward pass, so it then takes about a tenth of the time
MOST_FP16_SKIPS_IN_A_ROW = 12  # each halves the loss scale, which may have some way to fall


class DivergedError(MulticourseError):
    """Training has gone wrong for good, and its model must not be exported. All ranks raise it together."""


@dataclass
class Position:
    """Where a run stands. With the engine's snapshot, it is all that resuming needs."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    tokens_per_second: float | None = None
    skipped_steps: int = 0
    log_size: int = 0
    evaluation: Metrics = field(default_factory=dict)
    alarms: list[str] = field(default_factory=list)
    failed: bool = False  # the last alarm ended the run
    best_step: int = 0
    best_evaluation: Metrics = field(default_factory=dict)
    evaluations_since_best: int = 0


class Recorder(Protocol):
    """Where the loop's figures and checkpoints go. All ranks call each method."""

    @property
    def path(self) -> Path: ...

    def logging(self, position: Position) -> AbstractContextManager[None]:
        """Opens the log as it was at `position`."""

    def log(self, step: int, figures: Metrics) -> None: ...

    def save(self, position: Position, snapshot: Snapshot) -> None: ...


class Loop:
    def __init__(
        self, stepper: Stepper, recorder: Recorder, resumed: Snapshot | None, *, evaluates: bool = True
    ) -> None:
        self.stepper, self.recorder, self._evaluates = stepper, recorder, evaluates
        self.engine, self.settings, self.cluster = stepper.engine, stepper.settings, stepper.cluster
        self.position = Position(**resumed.notes["position"]) if resumed else Position()
        self.best_weights = resumed.best if resumed else {}  # only rank 0's count
        self.interrupted = False  # a stop was asked for, if only in the last step
        self._skips_in_a_row = 0
        if resumed:
            self.engine.restore(resumed)

    @property
    def progress(self) -> float:
        """The share of the schedule that is done."""
        if self.settings.train_minutes:
            return min(self.position.seconds / (60 * self.settings.train_minutes), 1)
        return self.position.step / self.settings.steps

    @property
    def finished(self) -> bool:
        return self.progress == 1 or 0 < self.engine.stage.patience <= self.position.evaluations_since_best

    def run(self, deadline: float) -> dict[str, Any]:
        """Train until the run is finished, a signal comes or time.monotonic() passes `deadline`. Returns a summary."""
        self._require_no_failure()
        settings, position = self.settings, self.position
        with (
            self.recorder.logging(position),
            _stop_signals() as signalled,
            progress_bar("training", visible=self.cluster.is_main) as show,
        ):
            last_save = time.monotonic()
            # Compiling would use up the warm-up of a run by the clock, which therefore starts after that step.
            clock_start = None if self.engine.stage.compiles else last_save - position.seconds

            def poll() -> dict[str, float]:
                """Clocks and signals differ between ranks, which must still all do the same thing next."""
                nonlocal clock_start
                now = time.monotonic()
                clock_start = now - position.seconds if clock_start is None else clock_start
                return {
                    "seconds": now - clock_start if self.cluster.is_main else 0,
                    "stop": signalled.is_set() or is_closed() or now > deadline,
                    "save": now - last_save > 60 * settings.save_minutes,
                }

            stop = False
            while not (self.finished or stop):
                before = self.progress
                figures, polled = self._take_step(poll)
                position.seconds = polled["seconds"]
                if self._evaluates and self._evaluation_is_due(before):
                    position.evaluation = finite_or_none(self.stepper.evaluate())
                    self._keep_if_best()
                    held_out = {f"eval/{name}": value for name, value in position.evaluation.items()}
                    figures |= held_out
                    self._watch(held_out, self.progress)
                if figures:
                    self._write(figures)
                self._require_finite_steps()
                stop = bool(polled["stop"]) or position.failed
                if stop or polled["save"] or self.finished or _is_multiple(position.step, settings.save_every):
                    self._save()
                    last_save = time.monotonic()
                show(self.progress, self._status())
            self.interrupted = bool(self.cluster.largest([stop or signalled.is_set()])[0])
        self._require_no_failure()
        return self._summary()

    def _take_step(self, poll: Callable[[], dict[str, float]]) -> tuple[Metrics, dict[str, float]]:
        """Returns the figures to log, if any, and the sums of what the ranks polled."""
        settings, position = self.settings, self.position
        step = position.step + 1
        # The schedule is read in the middle of a step, so that the first and last learning rates are not zero.
        progress = self.progress if settings.train_minutes else (step - 0.5) / settings.steps
        logged = step == 1 or _is_multiple(step, settings.log_every) or step == settings.steps
        result = self.stepper.step(step, progress, measure=logged, poll=poll)
        position.step, position.tokens = step, position.tokens + result.tokens
        position.tokens_per_second = self.stepper.tokens_per_second

        figures = {**result.metrics, "grad_norm": result.grad_norm, "lr": result.lr}
        if not math.isfinite(result.grad_norm):
            position.skipped_steps += 1
            self._skips_in_a_row += 1
            warn(f"Step {step} was skipped: its gradient is not finite.")
            return figures | {"skipped": True}, result.polled
        self._skips_in_a_row = 0
        if logged:
            self._watch(result.metrics, progress)
        return figures if logged else {}, result.polled

    def _watch(self, figures: Metrics, progress: float) -> None:
        position = self.position
        if not position.failed and (alarm := self.engine.stage.alarm(figures, progress)):
            position.alarms, position.failed = [*position.alarms, alarm], True

    def _require_no_failure(self) -> None:
        if self.position.failed:
            raise DivergedError(f"Stopped at step {self.position.step}, with no export. {self.position.alarms[-1]}")

    def _evaluation_is_due(self, progress_before: float) -> bool:
        if self.settings.eval_every:
            return self.progress == 1 or _is_multiple(self.position.step, self.settings.eval_every)
        number = int(self.progress * EVALUATIONS)
        # A run by the clock pays for all but its last evaluation with steps.
        is_affordable = self.position.tokens >= number * TRAINED_PER_EVALUATED * self.engine.stage.evaluation_tokens
        is_free = self.progress == 1 or not self.settings.train_minutes
        return number > int(progress_before * EVALUATIONS) and (is_free or is_affordable)

    def _keep_if_best(self) -> None:
        stage, position = self.engine.stage, self.position
        if (merit := stage.merit(position.evaluation)) is None:
            return
        if not position.best_step or merit > (stage.merit(position.best_evaluation) or []):
            position.best_step, position.best_evaluation = position.step, position.evaluation
            position.evaluations_since_best, self.best_weights = 0, self.engine.weights()
        elif self.progress > self.settings.warmup:  # at a low learning rate, standing still means nothing
            position.evaluations_since_best += 1

    def _require_finite_steps(self) -> None:
        is_fp16 = self.engine.precision == "fp16"
        if self._skips_in_a_row >= (MOST_FP16_SKIPS_IN_A_ROW if is_fp16 else MOST_SKIPS_IN_A_ROW):
            also = ", or with --precision bf16" if is_fp16 else ""
            raise DivergedError(
                f"Stopped at step {self.position.step}: {self._skips_in_a_row} gradients in a row were not finite. "
                f"Start again with a lower --lr or a longer --warmup{also}. The checkpoints so far are kept."
            )

    def _write(self, figures: Metrics) -> None:
        position = self.position
        line = figures | {name: getattr(position, name) for name in ("tokens", "seconds", "tokens_per_second")}
        self.recorder.log(position.step, line)

    def _save(self) -> None:
        self.recorder.save(self.position, replace(self.engine.snapshot(), best=self.best_weights))

    def _status(self) -> str:
        position, settings = self.position, self.settings
        speed = position.tokens_per_second or 0
        if settings.train_minutes or not speed:
            left = 60 * (settings.train_minutes or 0) * (1 - self.progress)
        else:
            left = (settings.steps - position.step) * position.tokens / position.step / speed
        name = self.engine.stage.headline
        held_out = "" if (figure := position.evaluation.get(name)) is None else f"  held-out {name} {figure:.4g}"
        return f"step {position.step:,}  {speed:,.0f} tokens/s  {duration(left)} left{held_out}"

    def _summary(self) -> dict[str, Any]:
        position = self.position
        return {
            "finished": self.finished,
            "out": str(self.recorder.path),
            "steps": position.step,
            "tokens": position.tokens,
            "seconds": position.seconds,
            "tokens_per_second": position.tokens_per_second,
            "world_size": self.cluster.size,
            "zero_stage": self.engine.zero_stage,
            "precision": self.engine.precision,
            "skipped_steps": position.skipped_steps,
            "alarms": position.alarms,
            "eval": position.evaluation,
        }


def _is_multiple(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0


@contextmanager
def _stop_signals() -> Iterator[threading.Event]:
    """Turn the signals that ask a job to end into a request to save and stop. A second Ctrl-C stops at once."""
    requested = threading.Event()

    def request(number: int, _: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    with handling_stop_signals(request):
        yield requested
