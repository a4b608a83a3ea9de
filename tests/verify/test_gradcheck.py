import math

import pytest
import torch

from polgrad import verify

X = torch.tensor([0.3, -1.2, 2.0])


def in_no_grad(x):
    with torch.no_grad():
        weight = x.exp()
    return weight * x


def clamped_in_place(x):
    weight = x**3
    with torch.no_grad():
        weight.clamp_(max=2)
    return weight


def square(slope):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.detach() ** 2

        @staticmethod
        def backward(ctx, gradient):
            return slope * ctx.saved_tensors[0] * gradient

    return Square.apply


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.detach().exp() * x,
        lambda x: torch.detach(x) * x,
        lambda x: x.data * x,
        lambda x: x.exp().detach_() * x,
        lambda x: x[0].item() * x,
        in_no_grad,
        clamped_in_place,
    ],
)
def test_stop_gradients_are_honoured(fn):
    assert "9 derivatives" in str(verify.gradcheck(fn, X))
    assert not torch.autograd.gradcheck(fn, X.double().requires_grad_(), raise_exception=False)


def test_a_custom_function_is_on_trial():
    verify.gradcheck(lambda x: square(2)(x) * x.detach(), X)
    with pytest.raises(AssertionError, match="autograd against finite differences"):
        verify.gradcheck(square(2.01), X)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * math.nan,
        lambda x: torch.where(x > 0, x.sqrt(), 0.0),  # a finite value with a NaN gradient
        lambda x: x * torch.rand(3),
    ],
)
def test_nan_and_randomness_fail(fn):
    with torch.random.fork_rng(), pytest.raises(AssertionError):
        verify.gradcheck(fn, X)


def test_only_inputs_that_require_gradient_are_moved():
    inputs = (X.clone().requires_grad_(), X, 2)
    assert "3 derivatives" in str(verify.gradcheck(lambda x, y, n: (x * y**n).sum(), inputs))


def test_a_gradient_formula():
    verify.check_gradient_formula(lambda x: x.sin().sum(), torch.cos, X)
    with pytest.raises(AssertionError, match="the formula"):
        verify.check_gradient_formula(lambda x: x.sin().sum(), torch.sin, X)


@pytest.mark.parametrize(
    ("fn", "inputs", "message"),
    [
        (torch.sin, torch.arange(3), "nothing to differentiate"),
        (torch.sin, 1.0, "inputs got a float"),
        (lambda x: x.float(), X, "too coarse"),
        (lambda x: 1.0, X, "return a tensor"),
    ],
)
def test_bad_input(fn, inputs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        verify.gradcheck(fn, inputs)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x**2).detach(),
        lambda x: (x**2).detach() + 0 * x,
        lambda x: 1e-8 * x.data.sum() + 0 * x[0],
        lambda x: torch.tensor(1.0).double(),
    ],
)
def test_a_function_with_no_path_for_the_gradient_checks_nothing(fn):
    with pytest.raises(AssertionError, match="detaches all of it"):
        verify.gradcheck(fn, X)
    with pytest.raises(AssertionError, match="detaches all of it"):
        verify.check_gradient_formula(lambda x: fn(x).sum(), torch.zeros_like, X)


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: (x**2).sum(), [1e4, 0.01]),
        (lambda x: (x**2).sum() + 5, [0, 0]),  # a stationary point
        (lambda x: x.clamp(max=1).sum(), [2, 1.001]),  # flat
        (lambda x: x.clamp(max=1).sum(), [1 - 1e-7, 1 + 1e-7]),  # kinks within the first step
        (lambda x: x.log_softmax(0)[0], [0, 1, -20, -40]),
        (lambda x: x.log_softmax(0)[0], [10, -10, 0]),
        (lambda x: x.log_softmax(0)[0], [30, 0, 0]),
        (lambda x: x.log_softmax(0)[0], [40, 0, torch.finfo(torch.float64).min]),
        (lambda x: x.softmax(0) @ x.log_softmax(0), [0, 0, 0]),
        (lambda x: x.softmax(0).detach() @ x.log_softmax(0), [0.1, 0.2, 0.5]),  # the mean score
        (lambda x: x.log().sum(), [1e-8, 1, 1e8]),
        (lambda x: (x.exp() - 1 - x).sum(), [1e-4, 1e-17, 0, 0.5]),
        (lambda x: x[:1].sin(), [1e8, math.nan]),
        (lambda x: 1e6 + x.sin().sum(), [1, 2]),
        (lambda x: torch.distributions.Normal(0, x).log_prob(x.new_ones([])), [0.5, 2]),
    ],
)
def test_a_right_gradient_passes_in_awkward_places(fn, x):
    verify.gradcheck(fn, torch.tensor(x, dtype=torch.float64))


@pytest.mark.parametrize(
    ("fn", "formula", "x"),
    [
        (lambda x: 1e20 + x.sum(), torch.ones_like, [1]),
        (lambda x: 1e20 + x.sum(), torch.zeros_like, [1]),
        (lambda x: 1e20 + x.sum(), lambda x: -x, [1]),
        (lambda x: 1e14 + x.sin().sum(), torch.cos, [1]),
        (lambda x: x.log_softmax(0)[0], lambda x: x.softmax(0) - x.new_tensor([1, 0]), [30, 0]),
        (lambda x: x.relu().sum(), lambda x: x + 0.5, [0]),
    ],
)
def test_rounding_and_kinks_are_named_when_they_hide_the_answer(fn, formula, x):
    with pytest.raises(ValueError, match=r"cannot tell .* rounding or a kink hides the answer"):
        verify.check_gradient_formula(fn, formula, torch.tensor(x, dtype=torch.float64))


def test_a_tolerance_that_is_given_is_absolute():
    def check(**tolerance):
        verify.check_gradient_formula(torch.sum, lambda x: 1.01 + 0 * x, X, **tolerance)

    check(atol=0.02)
    with pytest.raises(AssertionError, match=r"input 0 at \[0\]: got 1.01, expected 1"):
        check(atol=0.005)


def test_a_step_that_rounds_to_nothing_is_refused():
    with pytest.raises(ValueError, match="larger step"):
        verify.finite_differences(torch.sum, 1e12 * X)


def test_a_steep_input_does_not_excuse_a_wrong_sign_on_a_gentle_one():
    x = torch.tensor([1e-8, 1e7], dtype=torch.float64)
    with pytest.raises(AssertionError, match="the formula against"):
        verify.check_gradient_formula(
            lambda x: x.log().sum(), lambda x: x.new_tensor([1, -1]) / x, x
        )
