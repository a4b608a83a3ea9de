"""The instruments of probing: curves of weights, their edges, and fits up to a constant."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from polgrad.conformance._batches import REACH, Batch, both_ways, build, ragged
from polgrad.conformance._calling import Loss, Result
from polgrad.conformance._model import Correction, Model, Window

T = TypeVar("T")
Subject = Callable[[Batch], Result]
Curve = Callable[[Tensor], Tensor]

# Shrunk a little, so that no point falls on an edge that someone would choose.
_FAR = torch.linspace(1.5, REACH, 58, dtype=torch.float64)
GRID = 0.99937 * torch.cat([-_FAR.flip(0), both_ways(1e-6, 1, 90), _FAR])
# Between them, these tell every aggregation from every other.
MASKS = (ragged([1, 4, 2, 6], 6), ragged([3, 5, 2, 2, 1, 4], 9), ragged([7, 2], 11))


def noise(*shape: int) -> Tensor:
    """Fixed numbers, spread evenly between -1 and 1."""
    generator = torch.Generator().manual_seed(0)
    return 2 * torch.rand(shape, generator=generator, dtype=torch.float64) - 1


def full(advantages: Tensor, width: int = 1, **gaps: Tensor | float) -> Batch:
    """A batch with no padding, in which every aggregation weighs all tokens alike."""
    return build("a probe", torch.ones(len(advantages), width), advantages, **gaps)


def run(model: Model) -> Loss:
    """A model, in the form in which any other function is probed."""
    terms = {"ref_logprobs": model.kl, "entropies": model.entropy}
    return Loss(model.loss, frozenset(name for name, term in terms.items() if term.factor))


def policy_weights(fn: Subject, batch: Batch) -> Tensor:
    """The part of the weights that comes from the advantages, which leaves out a KL term's."""
    without = batch.replace(advantages=torch.zeros_like(batch.tensors["advantages"]))
    return fn(batch).weights - fn(without).weights.nan_to_num(0.0, 0.0, 0.0)


def curve(fn: Subject, gap: str, size: float) -> Curve:
    """From ``K`` rows of gaps to their first tokens' weights, ``[2, K]``, for A = ±``size``.

    Weights are per unit of advantage, and relative to a good token's at a gap of 0.
    """

    def measure(z: Tensor) -> Tensor:
        z = z.reshape(len(z), -1)
        z = torch.cat([torch.zeros_like(z[:1]), z])
        signs = torch.tensor([[1.0], [-1.0]], dtype=torch.float64)
        advantages = (size * signs).repeat_interleave(len(z))
        batch = full(advantages, z.shape[1], **{gap: z.repeat(2, 1)})
        weights = signs * policy_weights(fn, batch)[:, 0].reshape(2, -1)
        return weights[:, 1:] / weights[0, 0]

    return measure


def windows(inside: Curve) -> list[Window]:
    """For each row of ``inside``'s result, the widest interval around 0 on which it holds.

    An end that is out of reach is infinite. All ends are narrowed down in the same calls.
    """
    points = torch.stack([GRID[GRID < 0].flip(0), GRID[GRID > 0]])
    outside = ~inside(points.flatten()).reshape(-1, points.shape[1])  # a row for each end
    points = torch.nn.functional.pad(points, (1, 0)).repeat(len(outside) // 2, 1)
    edges, (ends,) = points[:, -1] * math.inf, outside.any(-1).nonzero(as_tuple=True)
    points, outside, each = points[ends], outside[ends], torch.arange(len(ends))
    for refinement in range(4 if len(ends) else 0):
        if refinement:
            outside = ~inside(points[:, 1:].flatten()).reshape(-1, len(ends), 256)[ends // 2, each]
            outside[:, -1] = True
        first = outside.int().argmax(-1)
        low, high = points[each, first, None], points[each, first + 1, None]
        points = low + (high - low) * torch.arange(257) / 256
    edges[ends] = points.mean(-1)
    return [(low, high) for low, high in edges.reshape(-1, 2).tolist()]


def around_edges(model: Model) -> Iterator[Batch]:
    """Each side of each of a model's edges, at other probabilities, advantages and lengths."""
    gate, u, k = model.gate, model.correction or Correction(), model.penalty
    caps, bounds = (torch.tensor(pair).log().tolist() for pair in (gate.weight, u.bounds))
    for gap, edges, summed in (
        ("d", [*gate.good, *gate.bad, *gate.clamp, *caps], gate.level == "product"),
        ("y", bounds, u.level == "product"),
        ("x", k.clamp, k.per_response),
    ):
        near = [e + side * (1e-3 * abs(e) + 15 * blur(e)) for e in edges for side in (-1, 1)]
        for n, size in ((1, 0.05), (5, 1), (1100, 30)):
            if rows := [(z, sign * size) for z in near if math.isfinite(z) for sign in (-1, 1)]:
                z, advantages = torch.tensor(rows, dtype=torch.float64).T
                gaps = {gap: z[:, None] / (n if summed else 1)}
                yield full(advantages, n, p=(5 * noise(len(z), n)).sigmoid(), **gaps)


def agree(got: Tensor, expected: Tensor, floor: Tensor | float = 1e-5) -> bool:
    """Equal to 1 part in 1,000 wherever ``got`` is a number, as most of it must be."""
    close = (got - expected).abs() <= 1e-3 * expected.abs() + floor
    return bool(close[got.isfinite()].all() and got.isfinite().double().mean() > 0.5)


def factor(got: Tensor, expected: Tensor) -> float | None:
    """The constant, other than 0, by which ``expected`` must be multiplied to give ``got``."""
    c = got.flatten() @ expected.flatten() / expected.square().sum()
    fits = c != 0 and (got - c * expected).abs().max() <= 2e-4 * got.abs().max()
    return float(c) if fits else None


def choose(
    fn: Subject,
    candidates: Iterable[T],
    model: Callable[[T], Model],
    observe: Callable[[Subject], Sequence[Tensor]],
) -> tuple[T | None, float]:
    """The first candidate whose observations are a multiple of ``fn``'s, and that multiple.

    If none fits them all, the first that fits the first observation will do.
    """
    got, fallback = observe(fn), list[tuple[T | None, float]]()
    for candidate in candidates:
        expected = observe(run(model(candidate)))
        first = factor(got[0], expected[0])
        if c := factor(torch.cat([*got]), torch.cat([*expected])):
            return candidate, first or c
        fallback += [(candidate, first)] if first else []
    return fallback[0] if fallback else (None, 1.0)


def snap(x: float, tolerance: float | None = None) -> float:
    """The shortest decimal within ``tolerance`` of ``x``; by default, within float32's errors."""
    tolerance = 2e-5 * abs(x) if tolerance is None else tolerance
    rounded = (0.0, *(float(f"{x:.{digits}g}") for digits in range(1, 10)))
    return next((y for y in rounded if abs(y - x) <= tolerance), x) if math.isfinite(x) else x


def blur(edge: float) -> float:
    """How far float32 may misplace an edge in the log-ratio."""
    return 4e-7 * (1 + abs(edge))


def same_edge(a: float, b: float) -> bool:
    """Whether two edges are one."""
    return a == b or (math.isfinite(a - b) and abs(a - b) <= 2 * blur(a))
