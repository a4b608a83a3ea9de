import pytest
import sympy as sp
import torch

import polgrad
from polgrad import aggregation, verify
from polgrad.verify import sg


def cispo(batch, cap=5, stop=sg):
    tokens = [t for row in batch for t in row]
    return sum(stop(sp.Min(t.ratio, cap)) * t.A * t.logp for t in tokens) / len(tokens)


CISPO = polgrad.algorithm("cispo")


def test_the_cross_check_reaches_every_case():
    assert "reach every case" in str(verify.cross_check(cispo, CISPO))


@pytest.mark.parametrize(
    ("objective", "algo"),
    [
        (lambda batch: cispo(batch, cap=4.99), CISPO),
        (lambda batch: cispo(batch, stop=lambda x: x), CISPO),  # the same value, another gradient
        (cispo, CISPO.replace(aggregation=aggregation.sequence_mean)),
        (cispo, CISPO.replace(entropy_coef=1e-4)),
        (cispo, lambda x, **given: CISPO.loss(x, **given) + 0 * x.sum()),  # reads the padding
        (cispo, lambda x, **given: CISPO.loss(x, **given).detach()),
    ],
)
def test_the_cross_check_catches(objective, algo):
    with pytest.raises(AssertionError):
        verify.cross_check(objective, algo)


def gated(scale, *, sign=1, slope=1, edge=1.2, side=1, least=0, cap=torch.inf, most=torch.inf):
    """A loss that drops a good token beyond an edge. Each keyword can plant a fault."""

    def loss(logprobs, old_logprobs, advantages, response_mask, **_):
        r = torch.where(response_mask, logprobs - old_logprobs, 0).exp().clamp(max=cap)
        A = advantages[:, None].clamp(-most, most)
        dropped = (r > edge) & (side * A > least)
        r = r + (slope - 1) * (r - r.detach())
        return -sign * scale * (response_mask * ~dropped * r * A).sum()

    return loss


def gated_objective(scale):
    def term(t):
        return sp.Piecewise((0, (t.ratio > 1.2) & (t.A > 0)), (scale * t.ratio * t.A, True))

    return lambda batch: sum(term(t) for row in batch for t in row)


@pytest.mark.parametrize("scale", [1e-8, 1e-4, 1, 1e4, 1e8])
def test_the_verdict_is_the_same_at_every_scale(scale):
    verify.cross_check(gated_objective(scale), gated(scale))
    with pytest.raises(AssertionError, match="against the objective"):
        verify.cross_check(gated_objective(scale), gated(scale * (1 + 1e-7)))
    for fault in ({"sign": -1}, {"slope": 1 + 1e-7}, {"side": -1}, {"edge": 1.2001}):
        with pytest.raises(AssertionError, match="against"):
            verify.cross_check(gated_objective(scale), gated(scale, **fault))


@pytest.mark.parametrize("fault", [{"edge": 1.1999}, {"least": 1e-5}, {"cap": 1e8}, {"most": 1e7}])
def test_a_fault_that_shows_only_far_out_or_near_an_edge_is_found(fault):
    with pytest.raises(AssertionError, match="against"):
        verify.cross_check(gated_objective(1), gated(1, **fault))


@pytest.mark.parametrize("width", [1e-8, 1e-4])
def test_a_narrow_band_is_checked_too(width):
    def objective(batch):
        tokens = [t for row in batch for t in row]
        clipped = [sp.Min(t.ratio * t.A, sp.Min(t.ratio, 1 + width) * t.A) for t in tokens]
        return sum(clipped) / len(tokens)

    verify.cross_check(objective, polgrad.algorithm("dapo", eps_low=1, eps_high=width))
    with pytest.raises(AssertionError, match="against"):
        verify.cross_check(objective, polgrad.algorithm("dapo", eps_low=1, eps_high=2 * width))


def test_an_objective_with_no_gradient_checks_nothing():
    with pytest.raises(AssertionError, match="cannot tell"):
        verify.cross_check(lambda batch: sp.S.Zero, gated(0))


def test_steps_are_cases_too():
    def objective(batch):
        tokens = [t for row in batch for t in row]
        closed = [sp.Heaviside(t.ratio - 1.2) * sp.Max(t.A, 0) for t in tokens]
        return sum(t.ratio * (t.A - shut) for t, shut in zip(tokens, closed))

    verify.cross_check(objective, gated(1))
    with pytest.raises(AssertionError, match="against"):
        verify.cross_check(objective, gated(1, edge=1.2001))


@pytest.mark.parametrize("least", [0.64, 0.9999])
def test_a_loss_that_drops_likely_tokens_is_caught(least):
    def loss(logprobs, old_logprobs, response_mask, **given):
        mask = response_mask & (old_logprobs.exp() < least)
        return gated(1)(logprobs, old_logprobs, response_mask=mask, **given)

    with pytest.raises(AssertionError, match="against"):
        verify.cross_check(gated_objective(1), loss)
