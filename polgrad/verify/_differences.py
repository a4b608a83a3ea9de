"""Central differences in float64, with an estimate of how far each can be trusted."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from polgrad import _checks
from polgrad._tensors import with_gradients
from polgrad.verify._freezing import Frozen

Inputs = Tensor | Sequence[Any]

_ROUNDING = 2 * torch.finfo(torch.float64).eps  # the least relative error of a computed value
_HUGE = 1e38  # a dtype's largest number stands in for infinity
_GROWTH = 4.3  # of the steps; not a power of 2, at which rounding errors would repeat


@with_gradients
def finite_differences(
    fn: Callable[..., Tensor], inputs: Inputs, *, step: float = 1e-6
) -> tuple[Tensor, ...]:
    """Central differences of ``fn(*inputs)``, with its stop-gradients held at their values.

    ``detach``, ``.data``, ``.item()`` and ``no_grad`` blocks all count as stop-gradients. What
    happens inside a custom ``autograd.Function`` does not: its backward must be its derivative.
    The result has a tensor for each differentiated input, shaped ``[*output, *input]``.
    """
    _checks.number("step", step, above=0)
    probe = Probe(fn, inputs)
    results = {i: probe.value.new_zeros(len(probe.value), probe.args[i].numel()) for i in probe.wrt}
    for i, j in probe.elements():
        if probe.input(i, j) + step == probe.input(i, j):
            raise ValueError(f"rounding hides a step of {step:g} in input {i}; pass a larger step")
        results[i][:, j] = probe.central(i, j, step)[0]
    return tuple(x.reshape((*probe.shape, *probe.args[i].shape)) for i, x in results.items())


class Probe:
    """A function near one point. Element ``j`` of input ``i`` moves, and outputs are flat."""

    def __init__(self, fn: Callable[..., Tensor], inputs: Inputs, *, hold: bool = True) -> None:
        self.fn = fn
        self.args, self.wrt = _prepare(inputs)
        self._frozen = Frozen() if hold else contextlib.nullcontext()
        with self._frozen:
            output = evaluate(fn, self.args)
        self.shape, self.value = output.shape, output.detach().reshape(-1)
        if not self.value.numel():
            raise ValueError("fn returned an empty tensor; return one number or more")
        if not self.value.isfinite().all():
            raise AssertionError(f"fn returned {output.tolist()}, which is not finite")
        if not torch.equal(self.value, self._at(self.wrt[0], 0, 0.0)):
            raise AssertionError("fn gave two results for the same inputs; seed its randomness")

    def elements(self) -> list[tuple[int, int]]:
        """Every ``(i, j)`` but those that are NaN or all but infinite, as padding may be."""
        flat = {i: self.args[i].reshape(-1) for i in self.wrt}
        return [(i, j) for i, x in flat.items() for j in (x.abs() < _HUGE).nonzero()[:, 0].tolist()]

    def input(self, i: int, j: int) -> float:
        return float(self.args[i].detach().view(-1)[j])

    def central(self, i: int, j: int, step: float) -> tuple[Tensor, Tensor, Tensor]:
        """The slope, the least error that rounding leaves in it, and right minus left slope."""
        x = self.input(i, j)
        step = max(abs(x) + step, math.nextafter(abs(x), math.inf)) - abs(x)  # as rounded
        up, down = self._at(i, j, step) - self.value, self._at(i, j, -step) - self.value
        size = self.value.abs() + up.abs() + down.abs()
        return (up - down) / (2 * step), _ROUNDING * size / step, (up + down) / step

    def attempt(self, i: int, j: int, step: float) -> Tensor:
        """:meth:`central`, stacked, or NaN if the step leaves the function's domain or branch."""
        try:
            return torch.stack(self.central(i, j, step))
        except (AssertionError, ArithmeticError, ValueError, RuntimeError):
            return self.value.new_full([3, len(self.value)], math.nan)

    def search(self, i: int, j: int) -> tuple[Tensor, Tensor, Tensor]:
        """The best slope from steps of every size, its error, and the steepest of the long chords.

        Small steps drown in rounding, and large ones meet curvature and kinks. Between them, the
        slopes of neighbouring steps agree, and how well they agree is the error.
        """
        x, sizes = abs(self.input(i, j)), self.args[i].detach().abs()
        largest = sizes[sizes < _HUGE].max()
        low, high = math.log(1e-15 * max(1, 8 * x)), math.log(8 * max(1, float(largest)))
        steps = torch.arange(low, high, math.log(_GROWTH), dtype=torch.float64).exp()[:, None]
        slope, rounding, bend = torch.stack([self.attempt(i, j, float(h)) for h in steps], 1)
        long = (steps > 1e-3 * max(1, x)) & (steps < 5 * max(1, float(largest)))
        chord = ((slope.abs() + bend.abs() / 2) * long).nan_to_num(0, 0).amax(0)
        # Extrapolate each pair of steps to a step of 0. Any bend that remains is a kink.
        slope = (_GROWTH**2 * slope[:-1] - slope[1:]) / (_GROWTH**2 - 1)
        kink = (_GROWTH * bend[:-1] - bend[1:]).abs() / (_GROWTH - 1)
        change = slope.diff(dim=0).abs()
        # What disturbed the function's values at a small step is still there at a larger one.
        noise = (change * steps[:-2]).nan_to_num(0, 0).cummax(0).values / steps[:-2]
        slope, steps = slope[1:-1], steps[1:-2]
        error = 2 * (change[:-1] + change[1:] + noise[1:] + rounding[1:-2]) + kink[1:-1]
        error = error.nan_to_num(math.inf, math.inf)

        # A saturated function is flat, and so has a small error, at any step that is far too large.
        share = (error / slope.abs()).nan_to_num(math.inf, math.inf)
        best = torch.where(share.amin(0) < 0.1, share.argmin(0), error.argmin(0))[None]
        found, found_error = slope.gather(0, best)[0], error.gather(0, best)[0]
        # If a step in proportion to the input tells another story, neither can be trusted.
        own = int((steps.log() - math.log(1e-3 * own_scale(x))).abs().argmin())
        gap = (slope[own] - found).abs()
        return found, torch.where(gap > 10 * error[own] + found_error, 2 * gap, found_error), chord

    def _at(self, i: int, j: int, shift: float) -> Tensor:
        moved = self.args[i].detach().clone()
        moved.view(-1)[j : j + 1] += shift
        shifted = [*self.args[:i], moved.requires_grad_(), *self.args[i + 1 :]]
        with self._frozen:
            output = evaluate(self.fn, shifted)
        return output.detach().reshape(-1)


def own_scale(x: float) -> float:
    """The distance over which a function of an input ``x`` is first taken to change."""
    return min(max(abs(x), 1e-8), 1.0) if x else 1.0


def evaluate(fn: Callable[..., Tensor], args: list[Any]) -> Tensor:
    # Copies keep the inputs intact if fn works in place.
    output = fn(*(x.clone() if isinstance(x, Tensor) else x for x in args))
    if isinstance(output, list | tuple) and all(isinstance(x, Tensor) for x in output):
        output = torch.cat([x.reshape(-1) for x in output])
    if not isinstance(output, Tensor):
        raise TypeError(f"fn returned a {type(output).__name__}; return a tensor")
    if output.dtype != torch.float64:
        raise TypeError(
            f"fn returned {output.dtype} for float64 inputs, too coarse for finite differences; "
            "keep the inputs' dtype"
        )
    return output


def _prepare(inputs: Inputs) -> tuple[list[Any], list[int]]:
    """Float64 copies of the inputs, and the positions of those to differentiate in."""
    if not isinstance(inputs, Tensor | list | tuple):
        raise TypeError(f"inputs got a {type(inputs).__name__}; pass a tensor or a tuple")
    args = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    floats = [i for i, x in enumerate(args) if isinstance(x, Tensor) and x.is_floating_point()]
    wrt = [i for i in floats if args[i].requires_grad] or floats
    if not any(args[i].isfinite().any() for i in wrt):
        raise ValueError("inputs holds nothing to differentiate in; pass a finite, floating tensor")
    for i in floats:
        args[i] = args[i].detach().double().contiguous().clone().requires_grad_(i in wrt)
    return args, wrt
