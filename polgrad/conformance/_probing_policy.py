"""Recovering the policy term. Each probe varies one thing, and each guess is checked against it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from polgrad.conformance import _model as m
from polgrad.conformance._batches import Batch, build
from polgrad.conformance._calling import Result
from polgrad.conformance._measuring import (
    GRID,
    MASKS,
    Curve,
    Subject,
    agree,
    choose,
    curve,
    factor,
    full,
    noise,
    policy_weights,
    run,
    same_edge,
    snap,
    windows,
)
from polgrad.conformance._model import OPEN, Average, Correction, Gate, Model, Window

_HUGE = 2.0**66  # an advantage that lifts even a ratio of e^-30 above a KL term's rounding errors
_HIDDEN = math.log(101)  # no one means a bound on the ratio beyond this as a clip
_UNIT = Average(factor=1.0)


def read_policy(fn: Subject, per_token: bool) -> Model:
    """A model of the terms that depend on the advantages. Its factor is 0 if there are none."""
    on_policy = policy_weights(fn, full(noise(8))).nan_to_num(0.0)
    streams = _streams_that_matter(fn)
    if not on_policy.any() and not streams:
        return Model()
    # The ratio's denominator is the old policy, unless only another stream moves the weights.
    against = streams[0] if streams else "old_logprobs"

    def usual(batch: Batch) -> Result:
        return fn(batch.replace(**{against: batch.tensors["old_logprobs"]}))

    size, limit = _advantage_range(usual)
    gate = _read_gate(usual, size, per_token) if streams else Gate(m.SCORE)
    model = Model(replace(gate, against=against), max_advantage=limit)
    if "rollout_logprobs" in streams[1:]:
        model = replace(model, correction=_read_correction(usual, size, gate))
    return _with_aggregation(fn, model)


def _streams_that_matter(fn: Subject) -> list[str]:
    shifts = GRID.repeat(2)[:, None]
    batch = full(torch.tensor([1.0, -1.0]).repeat_interleave(len(GRID)), p=math.exp(-31))
    usual, matter = policy_weights(fn, batch), []
    for name in ("old_logprobs", "ref_logprobs", "rollout_logprobs"):
        # Far from the reference, a KL term's rounding errors would pass for a dependence.
        shift = shifts.clamp(-1, 1) if name == "ref_logprobs" else shifts
        moved = policy_weights(fn, batch.replace(**{name: batch.logprobs + shift}))
        matter += [name] * (not agree(moved, usual, floor=0.0))
    return matter


def _advantage_range(fn: Subject) -> tuple[float, float]:
    """The size of advantage to probe with, and the size at which the function clamps them."""
    sizes = torch.tensor([0.01, 0.02, 1e4, _HUGE], dtype=torch.float64)
    small, twice, large, huge = (
        policy_weights(fn, full(torch.stack([size, -size])))[0, 0] for size in sizes
    )
    if agree(huge / small, sizes[3] / sizes[0]):
        return _HUGE, math.inf
    clamped = agree(twice / small, torch.tensor(2.0)) and agree(huge / large, torch.tensor(1.0))
    limit = snap(float(sizes[0] * large / small)) if clamped else math.inf
    return min(1.0, limit), limit


def _mirrored(measure: Curve) -> tuple[Curve, bool]:
    """A curve that falls as 1/r belongs to a ratio that is upside down: turn it over."""
    steps = torch.tensor([-1e-4, 1e-4], dtype=torch.float64)
    slopes = measure(steps).log() / steps
    inverted = bool(((slopes + 1).abs() < 0.05).any() and not (slopes > 0.05).any())
    return (lambda z: measure(-z)) if inverted else measure, inverted


def _read_gate(fn: Subject, size: float, per_token: bool) -> Gate:
    measure, inverted = _mirrored(curve(fn, "d", size))
    seen, fade = measure(GRID), 1e-4 * GRID.clamp(max=0).exp()
    fitting = (g for g in _gates(measure, seen) if agree(seen, _curve_of(g)(GRID), fade))
    gate = replace(next(fitting, Gate(None)), level=_level(measure))

    if gate.level is None and gate.surrogate == m.CLIP:
        geometric = replace(gate, surrogate=m.GEOMETRIC, level="token")
        rows = 0.9 * noise(64, 3)
        gate = geometric if agree(measure(rows), _curve_of(geometric)(rows)) else gate
    if gate.level in ("sequence", "product") and gate.clamp != OPEN:
        outliers = GRID[:, None] * torch.tensor([1.0, -1.0])
        gate = replace(gate, clamps_tokens=not agree(measure(outliers), torch.tensor(1.0)))
    gate = replace(gate, inverted=inverted)
    if gate.surrogate == m.UNCLIPPED and _is_stabilised(fn, gate):
        gate = replace(gate, surrogate=m.STABILISED)
    if gate.level == "sequence" and per_token and gate.surrogate != m.CAPPED:
        # Through a shared ratio, a token's advantage reaches its neighbour.
        weights = policy_weights(fn, full(torch.tensor([[1.0, 0.0], [-1.0, 0.0], [0.0, 0.0]]), 2))
        if weights[0, 1].abs() < 1e-3 * weights[0, 0].abs():
            gate = replace(gate, level="sequence-token")
    return gate


def _curve_of(gate: Gate) -> Curve:
    return curve(run(Model(gate, _UNIT)), "d", 1.0)


def _gates(measure: Curve, seen: Tensor) -> Iterator[Gate]:
    """For each family of surrogates, the member that the measured curves suggest."""
    good, bad = windows(lambda z: measure(z) != 0)
    yield Gate(m.SCORE)
    yield from _clipped(good, bad)
    if bounds := _bounds(seen[0]):
        low, high = (math.log(x) if x else -math.inf for x in bounds)
        clamp = (low if low < -_HIDDEN else -math.inf, high if high > _HIDDEN else math.inf)
        weight = (bounds[0] if low >= -_HIDDEN else 0.0, bounds[1] if high <= _HIDDEN else math.inf)
        yield Gate(m.CAPPED, weight=weight, clamp=clamp)
    # Inside its bounds, an undetached weight has the gate r (1 + logprob). Probes have p = 1/2.
    least, most = (snap(x) for x in (seen[0, [0, -1]] * (1 + math.log(0.5))).tolist())
    yield Gate(m.UNDETACHED, weight=(max(least, 0.0), most))
    damping = seen / GRID.exp()  # SAPO's is sech^2(tau (r - 1) / 2)
    taus = 2 * damping.rsqrt().acosh() / GRID.expm1().abs()
    telling = (damping > 0.1) & (damping < 0.9)
    if telling.any(-1).all():
        positive, negative = (snap(float(t[at].median())) for t, at in zip(taus, telling))
        yield Gate(m.SOFT, taus=(positive, negative))
        yield Gate(m.SOFT, taus=(positive, negative), clamp=(good[0], math.inf))


def _clipped(good: Window, bad: Window) -> Iterator[Gate]:
    """Read the ends of the two signs' windows as clips, and the outermost as a clamp."""
    if same_edge(*good) or same_edge(*bad):  # one sign of advantage has no gradient at all
        return
    floor, ceiling = min(good[0], bad[0]), max(good[1], bad[1])
    alike = all(map(same_edge, good, bad))
    if alike and floor > -_HIDDEN and ceiling < _HIDDEN and min(-floor, ceiling) < 1:
        yield Gate(m.NO_MINIMUM, good=good, bad=good)
    if ceiling < _HIDDEN and not same_edge(ceiling, -floor):
        ceiling = math.inf  # a dual clip
    good, bad = (
        (
            -math.inf if same_edge(low, floor) else low,
            math.inf if same_edge(high, ceiling) else high,
        )
        for low, high in (good, bad)
    )
    if good == bad == OPEN:
        yield Gate(m.UNCLIPPED, clamp=(floor, ceiling))
    elif good[0] == -math.inf:
        yield Gate(m.CLIP, good=good, bad=bad, clamp=(floor, ceiling))
    elif (bad[0], good[1]) == OPEN:
        yield Gate(m.MAXIMUM, good=good, bad=bad, clamp=(floor, ceiling))


def _bounds(seen: Tensor) -> Window | None:
    """The bounds for which ``seen`` would be a multiple of the clamped ratio."""
    at = seen.isfinite()
    seen, ratio = seen[at], GRID.exp()[at]
    sloping = (seen > seen[:1] * (1 + 1e-5)) & (seen < seen[-1:] * (1 - 1e-5))
    if not sloping.any() or seen[0] <= 0:
        return None
    ends = seen[[0, -1]] / (seen / ratio)[sloping].median()
    low, high = (snap(end, 2e-6 * end) for end in ends.tolist())
    free = (ends / ratio[[0, -1]]).log().abs() < 1e-3
    return 0.0 if free[0] else low, math.inf if free[1] else high


def _level(measure: Curve) -> str | None:
    """Which single gap gives one token the weight that it has in a row of three?"""
    rows = 0.9 * noise(64, 3) * torch.tensor([1.0, 0.3, 1.0, 1e-4]).repeat(16)[:, None]
    rows[::4] -= rows[::4].mean(-1, keepdim=True)  # inside any band, as a sequence
    seen = measure(rows)
    for level in ("token", "sequence", "product"):
        if agree(seen, measure(m.LEVELS[level](rows, torch.ones_like(rows))[:, 0])):
            return level
    return None


def _is_stabilised(fn: Subject, gate: Gate) -> bool:
    batch = full(noise(16), d=noise(16, 1).flip(0))
    rest = fn(full(torch.zeros(16))).weights
    expected = run(Model(replace(gate, surrogate=m.STABILISED), _UNIT))(batch).weights
    return factor(fn(batch).weights - rest, expected) is not None


def _read_correction(fn: Subject, size: float, gate: Gate) -> Correction:
    measure, inverted = _mirrored(curve(fn, "y", size))
    low, high = (math.exp(edge) for edge in windows(lambda z: measure(z)[0] != 0)[0])
    guesses = [Correction("masked", bounds=(snap(low), snap(high)))]
    if bounds := _bounds(measure(GRID)[0]):
        guesses.insert(0, Correction("truncated", bounds=bounds))
    for guess, level in itertools.product(guesses, ("token", "product", "sequence")):
        guess = replace(guess, level=level)
        expected = curve(run(Model(gate, _UNIT, correction=guess)), "y", 1.0)
        if all(agree(measure(z), expected(z), 0.0) for z in (GRID, 0.9 * noise(64, 3))):
            return replace(guess, inverted=inverted)
    return Correction(None)


def _with_aggregation(fn: Subject, model: Model) -> Model:
    """On-policy, a weight is the advantage times the aggregation's weight."""

    def observe(subject: Subject) -> list[Tensor]:
        batches = (build("a probe", mask, 0.2 + 0.5 * noise(len(mask))) for mask in MASKS)
        return [torch.cat([policy_weights(subject, batch).flatten() for batch in batches])]

    def complete(choice: tuple[str | None, str], c: float = 1.0) -> Model:
        return replace(model, normaliser=choice[0], policy=Average(choice[1], c))

    choices = itertools.product((None, *m.NORMALISERS), m.AGGREGATIONS)
    choice, c = choose(fn, choices, complete, observe)
    return complete(choice, c) if choice else replace(model, policy=Average(None, 1.0))
