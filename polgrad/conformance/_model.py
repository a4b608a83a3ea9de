"""Every loss that probing can recognise: the presets' parts, and the usual departures from them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from polgrad import kl, ratios, surrogates
from polgrad._tensors import by_sign, lengths, row_sum

Window = tuple[float, float]
OPEN: Window = (-math.inf, math.inf)

CLIP, UNCLIPPED = "clip", "unclipped ratio"
NO_MINIMUM, MAXIMUM = "clip with no minimum", "clip with a maximum in place of the minimum"
SCORE, CAPPED, SOFT = "advantage times log-probability", "capped weight", "sigmoid gate"
GEOMETRIC, STABILISED = "geometric mean of clipped ratios", "ratio with a log-ratio stabiliser"
UNDETACHED = "capped weight with no stop-gradient"

LEVELS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "token": lambda gap, mask: gap,
    "sequence": ratios.sequence,
    "product": lambda gap, mask: row_sum(gap),
    "sequence-token": ratios.sequence_token,
}

AGGREGATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "token mean": lambda mask: mask / mask.sum().clamp(min=1),
    "sequence mean": lambda mask: mask / _rows(mask) / lengths(mask),
    "sequence sum": lambda mask: mask / _rows(mask),
    "mean over the padded batch": lambda mask: mask / mask.numel(),
    "sequence sum over the longest length": lambda mask: mask / _rows(mask) / lengths(mask).max(),
    "sum over all tokens": lambda mask: mask,
    "sum of the responses' means": lambda mask: mask / lengths(mask),
    "sum over the padded width": lambda mask: mask / mask.shape[1],
    "token mean over the number of responses": lambda mask: mask / _rows(mask) / mask.sum(),
}

ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "k3": kl.k3,
    "k2": kl.k2,
    "k1": kl.k1,
    "|x|": kl.absolute,
    "k3 with its arguments swapped": lambda x: kl.k3(-x),
}


def _rows(mask: Tensor) -> Tensor:
    return mask.any(-1).sum().clamp(min=1)


def _normalised(advantages: Tensor, mask: Tensor, tokens: bool, bessel: int | None) -> Tensor:
    counted = advantages.expand_as(mask)[mask.bool()] if tokens else advantages
    spread = 1 if bessel is None else counted.std(correction=min(bessel, counted.numel() - 1))
    return (advantages - counted.mean()) / (spread + 1e-8)


NORMALISERS = {
    f"{verb} over {unit}{how}": partial(_normalised, tokens=unit == "tokens", bessel=bessel)
    for unit in ("tokens", "responses")
    for verb, bessel, how in (
        ("centred", None, ""),
        ("whitened", 1, ""),
        ("whitened", 0, " without Bessel's correction"),
    )
}


@dataclass(frozen=True)
class Gate:
    """The surrogate, and the ratio that it sees. None stands for a part that was not recognised."""

    surrogate: str | None = UNCLIPPED
    level: str | None = "token"
    against: str = "old_logprobs"
    inverted: bool = False
    good: Window = OPEN  # the log-ratios between which a token with A > 0 has a gradient
    bad: Window = OPEN
    weight: Window = (0.0, math.inf)  # CISPO's bounds
    taus: tuple[float, float] = (1.0, 1.0)
    clamp: Window = OPEN
    clamps_tokens: bool = True  # before they are pooled into a response's ratio

    def __call__(self, d: Tensor, advantages: Tensor, logprobs: Tensor, mask: Tensor) -> Tensor:
        d = -d if self.inverted else d
        pool = LEVELS[self.level or "token"]
        d = pool(d.clamp(*self.clamp), mask) if self.clamps_tokens else pool(d, mask)
        d = d if self.clamps_tokens else d.clamp(*self.clamp)
        if self.surrogate == SCORE:
            return advantages * logprobs
        if self.surrogate in (CAPPED, UNDETACHED):
            d = d.detach() if self.surrogate == CAPPED else d  # CISPO's weight is a constant
            return d.exp().clamp(*self.weight) * advantages * logprobs
        if self.surrogate == SOFT:
            return surrogates.SAPO(*self.taus)(d, advantages)
        if self.surrogate == STABILISED:
            return surrogates.QUATRO()(d, advantages)
        floor, ceiling = (
            by_sign(advantages, positive=good, negative=bad, zero=0.0)
            for good, bad in zip(self.good, self.bad)
        )
        d = d.clamp(floor, ceiling)
        if self.surrogate == GEOMETRIC:
            d = ratios.sequence(d * mask, mask)
        return advantages * d.exp()


@dataclass(frozen=True)
class Correction:
    """The rollout weight."""

    kind: str | None = "truncated"  # or "masked"
    level: str = "token"
    bounds: Window = (0.0, math.inf)
    inverted: bool = False

    def __call__(self, gap: Tensor, mask: Tensor) -> Tensor:
        u = LEVELS[self.level](-gap if self.inverted else gap, mask).exp()
        bounded = u.clamp(*self.bounds)
        return u * (bounded == u) if self.kind == "masked" else bounded


@dataclass(frozen=True)
class Penalty:
    """The KL term, before its coefficient."""

    estimator: str | None = "k3"
    per_response: bool = False
    ratio: str | None = None
    gradient: str = "own"  # or "none", or "k2"
    clamp: Window = OPEN
    corrected: bool = False
    against: str = "ref_logprobs"

    def __call__(self, x: Tensor, d: Tensor, mask: Tensor) -> Tensor:
        x = (row_sum(x) if self.per_response else x).clamp(*self.clamp)
        k = ESTIMATORS[self.estimator or "k3"](x)
        if self.gradient != "own":  # the value stays; the gradient is dropped or exchanged
            k = k.detach() + (self.gradient == "k2") * (kl.k2(x) - kl.k2(x).detach())
        return k * LEVELS[self.ratio](d, mask).exp() if self.ratio else k


@dataclass(frozen=True)
class Average:
    """How a term enters the loss: an aggregation, times a constant."""

    aggregation: str | None = "token mean"
    factor: float = 0.0

    def __call__(self, term: Tensor, mask: Tensor) -> Tensor:
        return self.factor * (AGGREGATIONS[self.aggregation or "token mean"](mask) * term).sum()


@dataclass(frozen=True)
class Model:
    """A whole loss. It expects ordinary numbers in the padding."""

    gate: Gate = Gate()
    policy: Average = Average()
    normaliser: str | None = None
    max_advantage: float = math.inf
    correction: Correction | None = None
    penalty: Penalty = Penalty()
    kl: Average = Average()
    entropy: Average = Average()

    def loss(self, logprobs: Tensor, *, response_mask: Tensor, **s: Tensor) -> Tensor:
        mask, old = response_mask, s["old_logprobs"]
        advantages = s["advantages"].reshape(len(mask), -1)
        if self.normaliser:
            advantages = NORMALISERS[self.normaliser](advantages, mask)
        advantages = advantages.clamp(-self.max_advantage, self.max_advantage)
        u = self.correction((old - s["rollout_logprobs"]) * mask, mask) if self.correction else 1
        loss = -self.entropy(s["entropies"], mask) if self.entropy.factor else mask.new_zeros(())
        if self.policy.factor:
            d = (logprobs - s[self.gate.against]) * mask
            loss = loss - self.policy(u * self.gate(d, advantages, logprobs, mask), mask)
        if self.kl.factor:
            x = (logprobs - s[self.penalty.against]) * mask
            k = self.penalty(x, (logprobs - old) * mask, mask)
            loss = loss + self.kl(u * k if self.penalty.corrected else k, mask)
        return loss
