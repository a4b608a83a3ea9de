"""Aggregations, corrections, ratios and the value loss."""

import math

import pytest
import torch
from torch import tensor

import polgrad
from polgrad import aggregation, corrections, ratios, surrogates, value
from polgrad.verify import assert_close

MASK = tensor([[1, 0, 0], [1, 1, 1], [0, 0, 0]])


@pytest.mark.parametrize(
    ("mode", "short", "long"),
    [
        (aggregation.token_mean, 1 / 4, 1 / 4),
        (aggregation.sequence_mean, 1 / 2, 1 / 6),
        (aggregation.sequence_sum, 1 / 2, 1 / 2),
        (aggregation.Constant(5), 1 / 10, 1 / 10),
    ],
)
def test_token_weights(mode, short, long):
    assert_close(aggregation.token_weights(mode, MASK), [[short, 0, 0], [long] * 3, [0] * 3])


def test_micro_batches_of_one_turn_the_token_mean_into_the_sequence_mean():
    found = aggregation.microbatch_weights(aggregation.token_mean, MASK[:2], 1)
    assert_close(found, [[1 / 2, 0, 0], [1 / 6] * 3])
    added = aggregation.microbatch_weights(aggregation.token_mean, MASK, [1, 2], average=False)
    assert_close(added[:2], 2 * found)
    with pytest.raises(ValueError, match="add up to 3"):
        aggregation.microbatch_weights(aggregation.token_mean, MASK, [1, 1])


@pytest.mark.parametrize(
    ("correction", "expected"),
    [
        (corrections.Truncated(2), [[0.25, 1.5, 2]]),
        (corrections.Truncated(2, 0.5), [[0.5, 1.5, 2]]),
        (corrections.Masked(2, 0.5), [[0, 1.5, 0]]),
        (corrections.Truncated(1.2, per_response=True), [[1.2]]),
        (corrections.Masked(2, per_response=True), [[1.5]]),
        (corrections.Masked(1.2, per_response=True), [[0]]),
    ],
)
def test_corrections(correction, expected):
    assert_close(correction(tensor([[0.25, 1.5, 4]], dtype=torch.float64).log()), expected)


def test_gspo_token_differs_from_gspo_only_with_per_token_advantages(draw):
    for per_token in (False, True):
        batch = draw(per_token=per_token)
        a, b = (
            polgrad.algorithm(name).weights(batch.logprobs, **batch.streams)
            for name in ("gspo", "gspo_token")
        )
        assert torch.allclose(a, b) != per_token


def test_the_product_is_the_responses_ratio():
    d = tensor([[2, 3, 1]], dtype=torch.float64).log()
    assert_close(ratios.product(d).exp(), [[6]])
    assert_close(ratios.sequence(d, tensor([[1.0, 1, 0]])).exp(), [[math.sqrt(6)]])


@pytest.mark.parametrize("advantage", [-1.0, 1.0])
def test_a_band_of_no_width_still_passes_the_on_policy_gradient(advantage):
    d = torch.zeros(1, 1, requires_grad=True)
    surrogates.Clip(0, 0)(d, tensor([[advantage]])).backward()
    assert d.grad == advantage


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_ratio_on_the_edge_of_the_band_keeps_its_whole_gradient(dtype):
    advantages = torch.tensor([[1.0], [-1.0]], dtype=dtype)
    for surrogate, edges in [
        (surrogates.Clip(), [math.log1p(0.2), math.log1p(-0.2)]),
        (lambda d, A: surrogates.GMPO()(d, A, torch.ones_like(d)), [0.4, -0.4]),
    ]:
        for beyond, inside in [(1, 1), (1 + 4 * torch.finfo(dtype).eps, 0)]:
            d = (torch.tensor(edges, dtype=dtype)[:, None] * beyond).requires_grad_()
            surrogate(d, advantages).sum().backward()
            torch.testing.assert_close(d.grad, inside * advantages * d.exp())


@pytest.mark.parametrize("surrogate", [surrogates.Clip(dual_clip=3), surrogates.SAPO()])
@pytest.mark.parametrize("advantage", [-1.0, 1.0])
def test_a_bounded_surrogate_is_flat_at_huge_ratios(surrogate, advantage):
    d = tensor([[100, 1e30, math.inf]], requires_grad=True)
    objective = surrogate(d, tensor([[advantage]])).sum()
    objective.backward()
    assert objective.isfinite() and not d.grad.any()


def test_the_value_loss_is_half_the_mean_squared_error():
    values = tensor([[1.0, 3.0, math.nan]], requires_grad=True)
    returns = torch.zeros(1, 3, requires_grad=True)
    loss = value.loss(values, returns, tensor([[1, 1, 0]]))
    loss.backward()
    assert loss == 2.5 and values.grad.tolist() == [[0.5, 1.5, 0]] and returns.grad is None


def test_the_clipped_value_loss_takes_the_larger_error(draw):
    batch = draw()
    returns, old = batch.streams["entropies"], draw(1).values
    clipped = old + (batch.values - old).clamp(-0.2, 0.2)
    errors = torch.maximum((batch.values - returns) ** 2, (clipped - returns) ** 2)
    found = value.loss(batch.values, returns, batch.mask, old_values=old, clip=0.2)
    assert_close(found, errors[batch.mask].mean() / 2)
    with pytest.raises(ValueError, match="old_values is missing"):
        value.loss(batch.values, returns, batch.mask, clip=0.2)
