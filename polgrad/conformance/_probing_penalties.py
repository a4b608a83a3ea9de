"""Recovering the KL term and the entropy bonus, which remain when every advantage is 0."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from polgrad.conformance._batches import Batch, build
from polgrad.conformance._calling import Result
from polgrad.conformance._measuring import (
    GRID,
    MASKS,
    Subject,
    agree,
    choose,
    full,
    noise,
    run,
    windows,
)
from polgrad.conformance._model import AGGREGATIONS, ESTIMATORS, STABILISED, Average, Model, Penalty

_UNIT = Average(factor=1.0)


def with_entropy(fn: Subject, model: Model) -> Model:
    """``model``, with the entropy bonus that ``fn`` has."""

    def observe(subject: Subject) -> list[Tensor]:
        batches = (build("a probe", mask, noise(len(mask))) for mask in MASKS)
        return [torch.cat([subject(batch).entropy_weights.flatten() for batch in batches])]

    if not observe(fn)[0].nan_to_num().any():
        return model
    found = choose(fn, _aggregations(model), lambda a: Model(entropy=Average(a, 1.0)), observe)
    return replace(model, entropy=Average(*found))


def with_kl(fn: Subject, model: Model) -> Model:
    """``model``, with the KL term that ``fn`` has."""

    def towards_old(batch: Batch) -> Result:
        return fn(batch.replace(old_logprobs=batch.tensors["ref_logprobs"]))

    def has_penalty(subject: Subject) -> bool:
        changes = _due_to_reference(subject, full(torch.zeros(6), 3, x=0.3 * noise(6, 3)))
        return any(change.nan_to_num().any() for change in changes)

    if has_penalty(fn):
        return _with_penalty(fn, model)
    if model.gate.surrogate != STABILISED and has_penalty(towards_old):
        found = _with_penalty(towards_old, model)
        return replace(found, penalty=replace(found.penalty, against="old_logprobs"))
    return model


def _with_penalty(fn: Subject, model: Model) -> Model:
    x, d = 0.3 * noise(2, 6, 3)
    none = torch.zeros(6)
    observe = _observer(full(none, 3, x=x), full(none, 3, x=x.abs()), full(none, 3, x=x, d=d))
    penalty, _ = choose(fn, _penalties(), lambda p: Model(penalty=p, kl=_UNIT), observe)
    if penalty is None:
        return replace(model, penalty=Penalty(None), kl=_UNIT)

    ragged = [
        build("a probe", mask, torch.zeros(len(mask)), x=0.1 + 0.1 * noise(*mask.shape))
        for mask in MASKS
    ]
    found = choose(
        fn,
        _aggregations(model),
        lambda a: Model(penalty=penalty, kl=Average(a, 1.0)),
        _observer(*ragged),
    )
    model = replace(model, penalty=penalty, kl=Average(*found))
    if model.correction:
        plain, corrected = (fn(full(none, 3, x=x, y=y)).weights for y in (0.0, d))
        if not agree(corrected, plain, floor=1e-4 * plain.abs().max()):
            model = replace(model, penalty=replace(penalty, corrected=True))
    return _with_clamp(fn, model)


def _aggregations(model: Model) -> list[str]:
    """The policy term's aggregation first, as the likeliest."""
    return sorted(AGGREGATIONS, key=lambda name: name != model.policy.aggregation)


def _penalties() -> Iterator[Penalty]:
    for ratio, estimator in itertools.product((None, "token", "sequence"), ESTIMATORS):
        yield Penalty(estimator, ratio=ratio)
    for estimator in ESTIMATORS:
        yield Penalty(estimator, per_response=True)
        yield Penalty(estimator, gradient="none")
        yield Penalty(estimator, gradient="k2")


def _due_to_reference(fn: Subject, batch: Batch) -> tuple[Tensor, Tensor]:
    """How the weights and the loss differ from those with the reference at the current policy."""
    apart, together = fn(batch), fn(batch.replace(ref_logprobs=batch.logprobs))
    return (apart.weights - together.weights).flatten(), (apart.loss - together.loss).reshape(1)


def _observer(*batches: Batch) -> Callable[[Subject], list[Tensor]]:
    """Weights first, then values: two estimators may share a gradient, or have none."""

    def observe(fn: Subject) -> list[Tensor]:
        weights, values = zip(*(_due_to_reference(fn, batch) for batch in batches))
        constant = fn(batches[0]).weights.flatten()  # k1's weight does not move with the reference
        return [torch.cat([constant, *weights]), torch.cat(values)]

    return observe


def _with_clamp(fn: Subject, model: Model) -> Model:
    """Find where the weights leave the estimator's curve, and test whether a clamp explains it."""

    def sweep(subject: Subject, x: Tensor) -> Tensor:
        x = torch.cat([x.new_full([1], 0.2), x])[:, None]
        weights = subject(full(torch.zeros(len(x)), x=x)).weights[:, 0]
        return weights[1:] / weights[0]

    def follows(x: Tensor) -> Tensor:
        got, expected = sweep(fn, x), sweep(run(model), x)
        return ~((got - expected).abs() > 1e-3 * expected.abs() + 1e-4)

    clamped = replace(model, penalty=replace(model.penalty, clamp=windows(follows)[0]))
    return clamped if agree(sweep(fn, GRID), sweep(run(clamped), GRID), 1e-4) else model
