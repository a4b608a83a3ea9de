import math

import pytest
import torch

from polgrad import verify


def test_the_monte_carlo_tolerance_is_the_standard_error():
    samples = torch.randn(10_000, generator=torch.Generator().manual_seed(0))
    verify.assert_mean(samples, 0)
    verify.assert_mean(samples[:100], 0.07)
    for wrong in (0.07, math.nan):
        with pytest.raises(AssertionError, match="standard errors"):
            verify.assert_mean(samples, wrong)


@pytest.mark.parametrize(
    ("a", "b"), [(math.nan, math.nan), ([1, 1], [[1, 1]]), ([], []), (1, 1.01)]
)
def test_assert_close_fails(a, b):
    with pytest.raises(AssertionError):
        verify.assert_close(a, b)


def test_a_quoted_number_must_round_to_the_text():
    verify.assert_quoted("41%", 0.414)
    verify.assert_quoted("−1,200.5", -1200.46)
    for text, value in [("41%", 0.416), ("0.50", 0.51), ("1", math.nan)]:
        with pytest.raises(AssertionError, match=f"the text says {text}"):
            verify.assert_quoted(text, value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("0,5", 5),
        ("0,500", 500),
        ("1,20", 120),
        ("1.200,5", 1.2005),
        ("1_0", 10),
        ("inf", math.inf),
    ],
)
def test_text_that_is_not_plainly_one_number_is_refused(text, value):
    with pytest.raises(ValueError, match="commas only between thousands"):
        verify.assert_quoted(text, value)


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
@pytest.mark.parametrize("outliers", [[1e6], [-1e6, 1e6], [1e6] * 10, [1e4], [1e200]])
@pytest.mark.parametrize("spread", [0, 1])
def test_outliers_cannot_buy_a_false_mean_its_tolerance(scale, outliers, spread):
    noise = torch.randn(999, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    samples = scale * torch.cat([5 + spread * noise, noise.new_tensor(outliers)])
    with pytest.raises(AssertionError, match="cannot tell"):
        verify.assert_mean(samples, 0)


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_skewed_rare_and_constant_samples_confirm_their_own_mean_and_no_other(scale):
    noise = torch.randn(20_000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    rare = (noise > 2).double(), math.erfc(2**0.5) / 2
    for samples, mean in [(noise.exp(), math.e**0.5), rare, (0 * noise + 0.1, 0.1)]:
        verify.assert_mean(scale * samples, scale * mean)
        with pytest.raises(AssertionError, match="standard errors"):
            verify.assert_mean(scale * samples, scale * mean * 1.4)


def test_assert_close_refuses_what_would_make_it_blind():
    with pytest.raises(TypeError, match="real numbers"):
        verify.assert_close(torch.tensor(1 + 1j), 1)
    with pytest.raises(ValueError, match="atol"):
        verify.assert_close(1, 2, atol=math.inf)


@pytest.mark.parametrize(
    ("samples", "wrong"),
    [
        ([5, 5, 1e6], 0),
        ([5] * 8 + [1e6] * 3, 0),
        ([0] * 90 + [1] * 10, 0),
        ([[1e8, 1e-5]] * 2, [1e8, -1e-5]),
    ],
)
def test_a_mean_beyond_every_sample_fails(samples, wrong):
    with pytest.raises(AssertionError):
        verify.assert_mean(torch.tensor(samples, dtype=torch.float64), wrong)


@pytest.mark.parametrize(("successes", "draws"), [(1, 4), (15, 100), (10, 1000)])
def test_a_few_successes_are_rewards_and_not_outliers(successes, draws):
    verify.assert_mean((torch.arange(draws) < successes).double(), 1.1 * successes / draws)
