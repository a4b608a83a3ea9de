"""When two losses count as equal on a batch."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from polgrad.conformance._batches import Batch
from polgrad.conformance._calling import Loss, Result, accumulated, failure

RTOL = 5e-5
RANDOM = "its result changes from call to call"
_NUDGE = 2e-6  # how far float32 may misplace a log-ratio


class Mismatch(NamedTuple):
    """How a function differs. Two mismatches of one ``kind`` count as the same fault."""

    kind: str
    text: str


def fault(fn: Callable[[Batch], Result], batch: Batch) -> Mismatch | None:
    """What ``fn`` does wrong by any standard: it raises, or its result is not finite."""
    got = _attempt(fn, batch)
    return got if isinstance(got, Mismatch) else None


def is_random(fn: Callable[[Batch], Result], batch: Batch) -> bool:
    """Whether two calls differ."""
    a, b = _attempt(fn, batch), _attempt(fn, batch)
    if isinstance(a, Mismatch) or isinstance(b, Mismatch):
        return type(a) is not type(b)
    return not all(torch.allclose(x, y, rtol=1e-5, atol=0) for x, y in zip(a, b))


def micro_batches(fn: Loss, batches: Sequence[Batch]) -> Iterator[tuple[str, int, Batch]]:
    """If ``fn`` names ``totals``, some trials of them: in words, the processes, and the batch."""
    if "totals" in fn.takes:
        several = [] if ignores_processes(fn, batches[0]) else [(4, "4 processes")]
        for processes, where in ((1, "one process"), *several):
            for batch in batches[:: 1 + len(batches) // 4]:
                yield f"as micro-batches with the totals of {where}", processes, batch


def ignores_processes(fn: Loss, batch: Batch) -> bool:
    """Whether ``fn`` names ``totals`` and was written for one process, which is no fault."""
    if "totals" not in fn.takes:
        return False
    one, four = (_attempt(accumulated(fn, n), batch) for n in (1, 4))
    if isinstance(one, Mismatch) or isinstance(four, Mismatch):
        return False
    return bool(one.weights.any()) and torch.allclose(one.weights, 4 * four.weights, atol=0)


def _attempt(fn: Callable[[Batch], Result], batch: Batch) -> Result | Mismatch:
    try:
        got = fn(batch)
    except Exception as error:
        return Mismatch("raises", f"it {failure(error)}")
    for part, x in zip(("loss", "gradient", "gradient"), got):
        if not math.isfinite(x.sum()):
            return Mismatch("not finite", f"its {part} is {'NaN' if x.isnan().any() else 'inf'}")
    return got


def mismatch(
    fn: Callable[[Batch], Result],
    reference: Loss,
    batch: Batch,
    value: bool = True,
    expected: Result | None = None,
) -> Mismatch | None:
    """The first way in which ``fn`` differs from ``reference`` by more than rounding."""
    got = _attempt(fn, batch)
    if isinstance(got, Mismatch):
        return got
    expected = expected or reference(batch)
    errors = [(a - b).abs() for a, b in zip(got, expected)]
    for allowed in slack(reference, batch, expected):
        loss, weights, entropy = (error > x for error, x in zip(errors, allowed))
        if not (weights.any() or entropy.any() or (value and loss)):
            return None
    if weights.any():
        return _wrong_weight(batch, weights, got.weights, expected.weights)
    if entropy.any():
        i, t = entropy.nonzero()[0].tolist()
        numbers = _versus(got.entropy_weights[i, t], expected.entropy_weights[i, t])
        return Mismatch("entropy", f"the weight on the entropy of token [{i}, {t}] is {numbers}")
    numbers = _versus(got.loss, expected.loss)
    return Mismatch("value", f"the gradient agrees, but the loss is {numbers}")


def slack(reference: Loss, batch: Batch, exact: Result) -> Iterator[Result]:
    """How far an honest float32 implementation may lie from the reference, entry by entry.

    Each bound is wider than the last and costs more calls, so stop at the first that is enough.
    """
    s, live = batch.tensors, batch.tensors["response_mask"]

    def bound(of_weights: Tensor, of_loss: Tensor) -> Result:
        size = (of_loss * (1 + s["logprobs"].abs())).where(live, 0.0).sum()
        sizes = (exact.loss.abs() + size, of_weights, exact.entropy_weights.abs())
        return Result(*((RTOL * x + 1e-35).nan_to_num() for x in sizes))

    terms = exact.weights.abs()
    yield Result(RTOL * (exact.loss.abs() + terms.sum()), RTOL * terms, RTOL * exact[2].abs())
    # Errors are relative to the terms that were added up, which may have cancelled.
    idle = batch.replace(advantages=torch.zeros_like(s["advantages"]))
    terms = terms + reference(idle).weights.abs()
    # k3's gradient is a difference of terms as large as beta * max(1, exp(-x)), even where it is 0.
    if "ref_logprobs" in reference.takes:
        at, near = (reference(idle.replace(ref_logprobs=s["logprobs"] - x)) for x in (0, 0.01))
        growth = (s["ref_logprobs"] - s["logprobs"]).clamp(min=0).exp()
        terms = terms + (near.weights - at.weights).abs() * growth
        yield bound(terms, terms)
    fresh = batch.replace(logprobs=s["old_logprobs"], ref_logprobs=s["old_logprobs"])
    plain = reference(fresh.replace(advantages=s["advantages"].abs())).weights.abs()
    # A gate that fades at large ratios loses its digits. One that fades with the ratio keeps them.
    d = (s["logprobs"] - s["old_logprobs"]).where(live, 0.0)
    ratio = d.maximum(d.mean(-1, keepdim=True)).clamp(max=0).exp()  # the token's, or its row's
    yield (errors := bound(terms + plain * ratio / 2, terms + plain))
    # A token within rounding of a clip's edge may fall on either side. On the edge that binds the
    # other sign, min(rA, clamp(r)A) has a tie, which from torch 2.14 costs it half its gradient.
    for side in (batch, batch.replace(advantages=-s["advantages"])):
        middle = exact if side is batch else reference(side)
        for step in (-_NUDGE, _NUDGE):
            moved = side.replace(**{k: s[k] + step for k in ("logprobs", "rollout_logprobs")})
            changes = ((a - b).abs().nan_to_num() for a, b in zip(reference(moved), middle))
            errors = Result(*map(torch.add, errors, changes))
        yield errors


def _wrong_weight(batch: Batch, wrong: Tensor, got: Tensor, expected: Tensor) -> Mismatch:
    s = batch.tensors
    padding = wrong & ~s["response_mask"]
    i, t = (padding if padding.any() else wrong).nonzero()[0].tolist()
    numbers = _versus(got[i, t], expected[i, t])
    if padding.any():
        return Mismatch("padding", f"the masked token [{i}, {t}] gets weight {numbers}")
    ratio = (s["logprobs"] - s["old_logprobs"])[i, t].exp()
    advantage = s["advantages"].reshape(len(got), -1).expand_as(got)[i, t]
    token = f"token [{i}, {t}] (ratio {ratio:.6g}, advantage {advantage:.3g})"
    return Mismatch("weight", f"{token} gets weight {numbers}")


def _versus(got: Tensor, expected: Tensor) -> str:
    return f"{got + 0.0:.6g}, not {expected + 0.0:.6g}"
