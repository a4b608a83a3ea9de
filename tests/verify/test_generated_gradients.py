"""Seeded gradients, right and subtly wrong, with values and inputs at scales from 1e-8 to 1e8."""

import itertools

import pytest
import torch

from polgrad import verify

SCALES = [1e-8, 1e-4, 1.0, 1e4, 1e8]
FUNCTIONS = {  # each with its gradient, worked out by hand
    "square": (lambda u: u @ u, lambda u: 2 * u),
    "sine": (lambda u: u.sin().sum(), torch.cos),
    "softmax": (lambda u: u.logsumexp(0), lambda u: u.softmax(0)),
    "absolute": (lambda u: u.abs().log().sum(), lambda u: 1 / u),
    "clip": (lambda u: u.exp().clamp(max=1).sum(), lambda u: u.exp() * (u < 0)),
    "held": (lambda u: u.detach().exp() @ u, torch.exp),
}
FAULTS = {  # the first input is negative, and has a slope; the last is positive
    "sign": lambda g: g * g.new_tensor([-1, 1, 1]),
    "constant": lambda g: g * g.new_tensor([1.0001, 1, 1]),
    "dropped": lambda g: g * g.new_tensor([0, 1, 1]),
    "leak": lambda g: g + 1e-4 * g.abs().max() * g.new_tensor([0, 0, 1]),
}


def with_backward(fn, gradient):
    """``fn``, whose backward pass is ``gradient``, right or wrong."""

    class Claimed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return fn(x)

        @staticmethod
        def backward(ctx, outer):
            return outer * gradient(*ctx.saved_tensors)

    return Claimed.apply


@pytest.mark.parametrize(("height", "width"), list(itertools.product(SCALES, SCALES)))
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_right_gradient_passes_and_each_wrong_one_fails(name, height, width):
    seed = 5 * SCALES.index(height) + SCALES.index(width)
    u = torch.rand(3, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    x = width * (0.1 + u) * u.new_tensor([-1, -1, 1])

    def fn(x):
        return height * FUNCTIONS[name][0](x / width)

    def formula(fault):
        return lambda x: fault(height / width * FUNCTIONS[name][1](x / width))

    verify.gradcheck(fn, x)
    verify.check_gradient_formula(fn, formula(torch.clone), x)
    for fault in FAULTS.values():
        with pytest.raises(AssertionError, match="the formula against"):
            verify.check_gradient_formula(fn, formula(fault), x)
        if name != "held":  # a custom function has no stop-gradients inside it
            with pytest.raises(AssertionError, match="autograd against"):
                verify.gradcheck(with_backward(fn, formula(fault)), x)


@pytest.mark.parametrize(("small", "large"), list(itertools.combinations(SCALES, 2)))
@pytest.mark.parametrize("wrong", [-2, 0, 2.1])
def test_a_large_derivative_does_not_hide_a_wrong_small_one(small, large, wrong):
    x = torch.tensor([small, large], dtype=torch.float64)
    with pytest.raises((AssertionError, ValueError), match="against|cannot tell"):
        verify.check_gradient_formula(lambda x: x @ x, lambda x: x * x.new_tensor([wrong, 2]), x)
