"""Gradients against finite differences, at whatever scale the function and its inputs have."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from polgrad import _checks
from polgrad._display import Markdown
from polgrad._tensors import with_gradients
from polgrad.verify._differences import Inputs, Probe, evaluate, own_scale

_NEGLIGIBLE = 1e-9  # as a share of the function's scale
_ROUGH = 1e-3  # the relative error allowed in a tiny derivative


@with_gradients
def gradcheck(
    fn: Callable[..., Tensor],
    inputs: Inputs,
    *,
    step: float = 1e-6,
    rtol: float = 1e-5,
    atol: float = 0.0,
) -> Markdown:
    """Check autograd's derivatives of ``fn(*inputs)`` against :func:`finite_differences`.

    Unlike ``torch.autograd.gradcheck``, it accepts a correct function with stop-gradients.
    It differentiates in the inputs that require gradient or, if none does, in all floating ones.
    Floating inputs are copied to float64. A NaN fails.

    A derivative ``d`` may be off by ``atol + rtol |d|``. ``step`` is the first step tried, scaled
    down for inputs below 1. Where it does not settle the matter, steps of every size are tried.
    If rounding or a kink hides the answer from them all, it raises ``ValueError``.
    """
    probe = Probe(fn, inputs)
    autograd = _jacobian(probe)
    return _compare("autograd", autograd, autograd, probe, step, rtol, atol)


@with_gradients
def check_gradient_formula(
    fn: Callable[..., Tensor],
    formula: Callable[..., Tensor | Sequence[Tensor]],
    inputs: Inputs,
    *,
    step: float = 1e-6,
    rtol: float = 1e-5,
    atol: float = 0.0,
) -> Markdown:
    """Check that ``formula(*inputs)`` is the gradient of the scalar ``fn(*inputs)``.

    The formula returns a tensor for each input that :func:`gradcheck` would differentiate in, and
    is judged as autograd is there.
    """
    probe = Probe(fn, inputs)
    result = formula(*(x.clone() if isinstance(x, Tensor) else x for x in probe.args))
    claimed = list(result) if isinstance(result, list | tuple) else [result]
    if len(claimed) != len(probe.wrt):
        raise ValueError(
            f"formula returned {len(claimed)} gradients; return one for each of inputs "
            f"{probe.wrt}, or set requires_grad on just the inputs that it covers"
        )
    if len(probe.value) != 1:
        raise ValueError("fn returned several numbers; return a scalar")
    shapes = [probe.args[i].shape for i in probe.wrt]
    flat = [
        _checks.shaped("formula's result", g, s).reshape(1, -1) for g, s in zip(claimed, shapes)
    ]
    claim = torch.cat(flat, 1).detach().to(probe.value)
    return _compare("the formula", claim, _jacobian(probe), probe, step, rtol, atol)


def _jacobian(probe: Probe) -> Tensor:
    """Autograd's derivatives, with a row for each output and the inputs laid end to end."""
    output = evaluate(probe.fn, probe.args).reshape(-1)
    if not output.requires_grad:
        raise AssertionError("fn's result carries no gradient; something detaches all of it")
    inputs = [probe.args[i] for i in probe.wrt]
    rows = [
        torch.autograd.grad(y, inputs, retain_graph=True, materialize_grads=True) for y in output
    ]
    return torch.stack([torch.cat([x.reshape(-1) for x in row]) for row in rows])


def _compare(
    name: str, claim: Tensor, autograd: Tensor, probe: Probe, step: float, rtol: float, atol: float
) -> Markdown:
    _checks.number("step", step, above=0)
    _checks.number("rtol", rtol, at_least=0)
    _checks.number("atol", atol, at_least=0)
    places = [(i, j) for i in probe.wrt for j in range(probe.args[i].numel())]
    slope, error, size, reach = _measure(probe, places, claim, step, rtol, atol)

    def first(where: Tensor) -> tuple[str, float, float, float]:
        row, k = where.nonzero()[0].tolist()
        i, j = places[k]
        index = [int(n) for n in torch.unravel_index(torch.tensor(j), probe.args[i].shape)]
        place = f"{f'output {row}, ' if len(claim) > 1 else ''}input {i} at {index}"
        return place, float(claim[row, k]), float(slope[row, k]), float(error[row, k])

    # Where terms nearly cancel, the claim has rounding errors of its own.
    scale, gap = min(max(size, reach), 1), (claim - slope).abs() - error
    allowed, slack = atol + rtol * slope.abs(), 1e-12 * scale + 1e-14 * size
    excused = allowed + slack * (error >= 1e-7 * slope.abs())  # unless the slope is sharp
    wrong = ~claim.isfinite() | (gap > excused + _NEGLIGIBLE * scale)
    if wrong.any():
        place, got, expected, _ = first(wrong)
        raise AssertionError(
            f"{name} against finite differences, {place}: got {got:.10g}, expected {expected:.10g}"
            f" ({int(wrong.sum())} of {wrong.numel()} derivatives differ)"
        )

    # Agreement means something only if the slope was measured well enough. One that is tiny for
    # this function never is, so there autograd has to be a second witness.
    autograd = torch.where(autograd.isfinite(), autograd, claim)
    most = torch.maximum(claim.abs(), autograd.abs())
    tiny = error <= _NEGLIGIBLE * scale
    tiny |= (error <= _NEGLIGIBLE * size) & ((error < _ROUGH * most) | (most <= _NEGLIGIBLE))
    tiny |= (most == 0) & (error <= rtol * scale)
    tiny &= (claim - autograd).abs() <= _ROUGH * most + slack / 100
    tiny &= gap <= excused
    hidden = ~((error <= allowed) & (gap <= allowed) | tiny)
    if not (most.any() or size or reach):  # flat, as a clipped loss may be
        _refuse_detached(probe)
        hidden = error.isinf()
    if hidden.any():
        place, got, expected, spread = first(hidden)
        raise ValueError(
            f"cannot tell whether {name} is right for {place}: it gives {got:.6g}, but rounding or "
            f"a kink hides the answer, which differences put at {expected:.6g} ± {spread:.1g}"
            "; move the inputs off any kink, drop large constant terms from fn, or pass atol"
        )
    return Markdown(f"✓ Finite differences agree with {name} on all {claim.numel()} derivatives.")


def _measure(
    probe: Probe,
    places: list[tuple[int, int]],
    claim: Tensor,
    step: float,
    rtol: float,
    atol: float,
) -> tuple[Tensor, Tensor, float, float]:
    """Each slope and its error, the largest slope, and the steepest of the long chords.

    Those give a scale at a stationary or saturated point. A search is the last resort.
    """
    slope, error, chord = (torch.zeros_like(claim) for _ in range(3))
    movable = set(probe.elements())
    columns = [(k, i, j) for k, (i, j) in enumerate(places) if (i, j) in movable]
    for k, i, j in columns:
        x = probe.input(i, j)
        slope[:, k], error[:, k], bend = probe.attempt(i, j, step * own_scale(x))
        far, far_error, far_bend = probe.attempt(i, j, 0.01 * max(1, abs(x)))
        still = (slope[:, k] == 0) & (bend == 0) & (far == 0) & (far_bend == 0)
        # One step settles a slope that is the same on both sides, or 0 because nothing moves.
        error[:, k] = torch.where(bend.abs() < 0.01 * slope[:, k].abs(), error[:, k], math.inf)
        error[:, k] = torch.where(still, far_error, error[:, k])

    def largest() -> float:
        return float(torch.where(error < 0.1 * slope.abs(), slope.abs(), 0).max())

    settled = (claim - slope).abs() + error <= atol + rtol * slope.abs()
    settled |= (claim == 0) & (slope == 0) & (error <= _NEGLIGIBLE * largest())
    for k, i, j in columns:
        if not settled[:, k].all():
            for known, found in zip((slope, error, chord), probe.search(i, j)):
                known[:, k] = torch.where(settled[:, k], known[:, k], found)
    return slope, error, largest(), float(chord.max())


def _refuse_detached(probe: Probe) -> None:
    """A gradient of 0 proves nothing if it is 0 only because stop-gradients are held."""
    free = Probe(probe.fn, probe.args, hold=False)
    for i, j in free.elements():
        slope, error, _ = free.search(i, j)
        if (slope.abs() > 10 * error).any():
            raise AssertionError("fn changes with its inputs, but something detaches all of it")
