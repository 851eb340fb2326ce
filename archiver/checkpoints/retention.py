"""Policies for which checkpoints to keep. A step is kept if any policy keeps it."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from archiver.arguments import whole_number
from archiver.checkpoints.steps import Step
from archiver.container.encryption.envelope import Audience
from archiver.container.encryption.keys import Identity
from archiver.errors import UsageError, printable
from archiver.names import public

Mode = Literal["min", "max"]


def _check_count(policy: object, field: str) -> None:
    count = whole_number(f"the {field} of {type(policy).__name__}", getattr(policy, field), 1)
    object.__setattr__(policy, field, count)


@public("archiver.checkpoints")
@dataclass(frozen=True)
class Latest:
    """A policy that keeps the steps that were saved last, whatever their numbers.

    Args:
        count: How many steps to keep.

    Raises:
        UsageError: `count` is not a whole number from 1.
    """

    count: int

    def __post_init__(self) -> None:
        _check_count(self, "count")

    def _kept(self, steps: Sequence[Step]) -> Iterable[Step]:
        return steps[-self.count :]


@public("archiver.checkpoints")
@dataclass(frozen=True)
class Best:
    """A policy that keeps the steps with the best values of a metric.

    In a tie, the step that was saved first is kept. A value that is NaN or missing is never best.

    Args:
        count: How many steps to keep.
        metric: A name that is passed to `Checkpoints.save` in `metrics`.
        mode: `"min"` if the lowest value is the best, and `"max"` if the highest is.

    Raises:
        UsageError: `count` is not a whole number from 1, or `metric` or `mode` is not valid.
    """

    count: int
    metric: str
    mode: Mode = "min"

    def __post_init__(self) -> None:
        _check_count(self, "count")
        if self.mode not in ("min", "max") or not isinstance(self.metric, str):
            raise UsageError(
                f"expected a metric's name and the mode 'min' or 'max', not {self.metric!r} "
                f"and {self.mode!r}."
            )

    def _kept(self, steps: Sequence[Step]) -> Iterable[Step]:
        scored = [step for step in steps if not math.isnan(step.metrics.get(self.metric, math.nan))]
        scored.sort(key=lambda step: step.metrics[self.metric], reverse=self.mode == "max")
        return scored[: self.count]


@public("archiver.checkpoints")
@dataclass(frozen=True)
class Every:
    """A policy that keeps steps at regular intervals.

    Args:
        interval: Each step whose number is a multiple of this is kept.

    Raises:
        UsageError: `interval` is not a whole number from 1.
    """

    interval: int

    def __post_init__(self) -> None:
        _check_count(self, "interval")

    def _kept(self, steps: Sequence[Step]) -> Iterable[Step]:
        return (step for step in steps if not step.number % self.interval)


Policy = Latest | Best | Every


def checked_policies(keep: Policy | Iterable[Policy] | None) -> list[Policy]:
    policies = [] if keep is None else list(keep) if isinstance(keep, Iterable) else [keep]
    if not all(isinstance(policy, Policy) for policy in policies):
        raise UsageError(f"keep={keep!r} is not a list of policies, such as [Latest(3)].")
    return policies


def kept(policies: Iterable[Policy], steps: Sequence[Step]) -> set[int]:
    """Return the numbers of the steps to keep. `steps` must be in commit order."""
    return {step.number for policy in policies for step in policy._kept(steps)}


def expired(policies: Sequence[Policy], steps: Sequence[Step]) -> set[int]:
    """Return the numbers of the steps to remove. `steps` must be in commit order.

    The latest step stays, and a step whose manifest cannot be read is neither counted nor removed.
    A link never takes the place of a real step, since its target may go at any time.
    """

    def among(some: list[Step]) -> set[int]:
        return {step.number for step in some[:-1]} - kept(policies, some)

    readable = [step for step in steps if step.is_readable] if policies else []
    real = [step for step in readable if not step.is_link]
    links = {step.number for step in readable if step.is_link}
    return among(real) | (links and links & among(readable))


def warn_of_unknown_metrics(policies: Iterable[Best], steps: Sequence[Step]) -> None:
    known = {name for step in steps for name in step.metrics}
    for policy in policies:
        if known and policy.metric not in known:
            warnings.warn(
                f"{policy} keeps nothing yet: the steps have only the metrics "
                f"{printable(sorted(known))}. Check what is passed to save() as metrics=.",
                stacklevel=2,
            )


def checked_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    if not isinstance(metrics, Mapping | None):
        raise UsageError(f"metrics must be a dict of numbers, not {type(metrics).__name__}.")
    numbers = {}
    for name, value in (metrics or {}).items():
        try:
            if not isinstance(name, str) or isinstance(value, str | bytes):
                raise TypeError
            numbers[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise UsageError(
                f"the metric {name!r} is a {type(value).__name__}. Give each metric a name and "
                "one number, and put other values in the state or in metadata=."
            ) from None
    return numbers


def check_metrics_readable(policies: Sequence[Policy], to: Audience | None, url: str) -> None:
    """Refuse `Best` for steps whose metrics the writer could not read back."""
    if to is None or to.public_metrics or not any(isinstance(each, Best) for each in policies):
        return
    own = {key.fingerprint for key in to.base_keys if isinstance(key, Identity)}
    if own.isdisjoint(key.fingerprint for key in to.recipients):
        raise UsageError(
            f"{url}: Best must read the metrics of earlier steps, and encrypt_to hides them. Pass "
            "the private key of a recipient as decrypt_with, or pass public_metrics=True to leave "
            "the metrics readable by anyone."
        )
