"""``Algorithm``: inputs that break other libraries, open parts, and errors."""

import functools
import math

import pytest
import torch
from torch import tensor

import polgrad
from polgrad import advantages, aggregation, corrections, kl, surrogates, toys
from polgrad.verify import assert_close

PPO = polgrad.algorithm("ppo")
close = functools.partial(assert_close, rtol=1e-6)


def on_policy(run, algo, logprobs, mask, A, **more):
    given = {"old_logprobs": logprobs, "response_mask": tensor(mask), "advantages": tensor(A)}
    return run(algo, logprobs, **{**given, **more})


def test_junk_in_padding(run):
    logprobs = tensor([[-1, -2, math.nan], [-0.5, math.nan, -math.inf]])
    loss, gradient = on_policy(run, PPO, logprobs, [[1, 1, 0], [1, 0, 0]], [1, -1])
    close(loss, -1 / 3)
    close(gradient, [[-1 / 3, -1 / 3, 0], [1 / 3, 0, 0]])


@pytest.mark.parametrize("mode", [aggregation.token_mean, aggregation.sequence_mean])
def test_empty_response(run, mode):
    algo = PPO.replace(aggregation=mode)
    loss, gradient = on_policy(run, algo, -torch.ones(2, 2), [[1, 1], [0, 0]], [2, -2])
    assert loss == -2 and gradient.tolist() == [[-1, -1], [0, 0]]


@pytest.mark.parametrize(("A", "expected"), [([1, 1], -1.1), ([0, 1], -0.5)])
def test_a_clipped_ratio_overflows(run, A, expected):
    old = tensor([[-96.0], [-1.0]])
    loss, gradient = on_policy(run, PPO, -torch.ones(2, 1), [[1], [1]], A, old_logprobs=old)
    close(loss, expected)
    assert gradient.tolist() == [[0], [-0.5]]


def test_an_unclipped_ratio_overflows_to_infinity(run):
    loss, _ = on_policy(run, PPO, -torch.ones(1, 1), [[1]], [-1], old_logprobs=tensor([[-96.0]]))
    assert loss == math.inf


@pytest.mark.parametrize("per_response", [False, True])
def test_a_token_that_is_corrected_away_gets_zero(run, per_response):
    algo = PPO.replace(correction=corrections.Masked(2, 0.5, per_response))
    given = {"old_logprobs": tensor([[-200.0], [-1.0]]), "rollout_logprobs": -torch.ones(2, 1)}
    loss, gradient = on_policy(run, algo, -torch.ones(2, 1), [[1], [1]], [-1, 1], **given)
    assert loss == -0.5 and gradient.tolist() == [[0], [-0.5]]


def test_accumulation(run):
    masks = [[[1, 0, 0]], [[1, 1, 1]]]
    totals = polgrad.batch_totals([tensor(mask) for mask in masks])
    first, second = (
        on_policy(run, PPO, -torch.ones(1, 3), mask, [A], totals=totals)
        for mask, A in zip(masks, (3, -1))
    )
    assert first[0] + second[0] == 0
    assert first[1].tolist() == [[-3 / 4, 0, 0]] and second[1].tolist() == [[1 / 4] * 3]


def test_the_entropy_bonus_is_aggregated_like_the_policy_term(draw):
    batch = draw()
    bonus = PPO.replace(entropy_coef=0.5).loss(batch.logprobs, **batch.streams)
    plain = PPO.loss(batch.logprobs, **batch.streams)
    assert_close(plain - bonus, 0.5 * batch.streams["entropies"][batch.mask].mean())


def test_an_unused_stream_is_ignored(draw):
    batch = draw()
    odd = {**batch.streams, "ref_logprobs": torch.zeros(1), "entropies": None}
    assert PPO.loss(batch.logprobs, **odd) == PPO.loss(batch.logprobs, **batch.streams)


def test_notes_do_not_outlive_the_parts_that_they_describe():
    grpo = polgrad.algorithm("grpo")
    assert "eps_low" not in grpo.replace(surrogate=surrogates.CISPO(), name="mine").describe()
    assert "beta" not in grpo.replace(kl=None).describe()
    assert grpo.replace(kl=None, notes=("No KL.",)).describe().endswith("\n\nNo KL.")
    assert "beta (default 0.04)" in grpo.replace(name="mine").describe()


def test_a_readers_own_parts_work_in_every_tool():
    own = polgrad.Algorithm(
        advantage=lambda rewards, group_ids: advantages.rloo(rewards, group_ids=group_ids),
        ratio=lambda log_ratio: log_ratio.sum(-1, keepdim=True),
        surrogate=lambda log_ratio, advantages, scale=1: scale * log_ratio.exp() * advantages,
        aggregation=lambda mask, totals: mask / mask.sum(-1, keepdim=True) / totals.rows,
    )
    chain = toys.chain()
    stale = tensor([[0.5, 0], [0, 1], [2, 0]])
    update = toys.expected_update(own, chain, chain.uniform(), old_logits=stale, group_size=2)
    assert_close(update.mean, update.true_gradient)  # the plain product is unbiased off-policy
    assert toys.train(own, chain, steps=40, seed=0).expected_returns[-1] > 0.9
    assert "<lambda>" in own.describe()


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"surrogate": surrogates.Clip}, "pass an instance"),
        ({"surrogate": "clip"}, "surrogate got 'clip'"),
        ({"surrogate": lambda r, A: r}, "parameter 'r'.*log_ratio"),
        ({"ratio": lambda: 0}, "asks for no input"),
        ({"kl": kl.k3}, "kl.InLoss"),
    ],
)
def test_a_bad_part_fails_when_built(parts, message):
    with pytest.raises(TypeError, match=message):
        PPO.replace(**parts)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"old_logprobs": None}, "old_logprobs is missing"),
        ({"old_logprobs": torch.zeros(6, 1)}, r"old_logprobs got shape \[6, 1\].*\[6, 7\]"),
        ({"advantages": torch.zeros(7)}, r"advantages got shape \[7\]"),
        ({"advantages": [1.0] * 6}, "advantages got a list"),
        ({"response_mask": torch.ones(6, 8)}, "response_mask got shape"),
        ({"logprobs": torch.zeros(6, 7, 50)}, r"logprobs got shape \[6, 7, 50\]"),
        ({"logprobs": torch.zeros(6, 7, dtype=torch.cfloat)}, "pass real numbers"),
        ({"totals": 12}, "batch_totals"),
    ],
)
def test_a_bad_call_names_the_argument(draw, change, message):
    batch = draw()
    with pytest.raises((ValueError, TypeError), match=message):
        PPO.loss(**{"logprobs": batch.logprobs, **batch.streams, **change})


def test_a_part_that_returns_the_wrong_shape_is_named(draw):
    batch = draw()
    with pytest.raises(ValueError, match=r"the ratio's result got shape \[6\]"):
        PPO.replace(ratio=lambda log_ratio: log_ratio.sum(-1)).loss(batch.logprobs, **batch.streams)


def test_advantages_name_what_they_lack(draw):
    batch = draw()
    with pytest.raises(ValueError, match="values is missing"):
        PPO.advantages(batch.rewards, response_mask=batch.mask)
    with pytest.raises(ValueError, match="response_mask is missing"):
        PPO.advantages(batch.rewards, values=batch.values)


def test_check_batch_ignores_padding(draw):
    batch = draw()
    batch.logprobs[~batch.mask] = math.nan
    totals = polgrad.batch_totals(batch.mask)
    assert polgrad.check_batch(batch.logprobs, totals=totals, **batch.streams) is None
    with pytest.raises(ValueError, match="totals counts"):
        polgrad.check_batch(
            batch.logprobs, response_mask=batch.mask, totals=polgrad.batch_totals(batch.mask[:1])
        )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logprobs", math.nan),
        ("old_logprobs", 0.7),
        ("ref_logprobs", -math.inf),
        ("advantages", math.inf),
        ("entropies", -1),
        ("response_mask", 2),
    ],
)
def test_check_batch_names_the_first_bad_value(draw, name, value):
    batch = draw(per_token=True)
    given = {"logprobs": batch.logprobs, **batch.streams, "response_mask": batch.mask.long()}
    given[name][0, 6] = value
    with pytest.raises(ValueError, match=rf"{name}\[0, 6\] is {value}"):
        polgrad.check_batch(**given)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_weights_are_the_same_whatever_the_callers_gradient_mode(preset, draw, run, mode):
    with mode():
        batch = draw()
        weights = preset.weights(batch.logprobs, **batch.streams)
    batch = draw()
    torch.testing.assert_close(weights, -run(preset, batch.logprobs, **batch.streams)[1])


def test_check_batch_takes_densities_once_they_are_declared():
    z, mask = torch.randn(8, 16, generator=torch.Generator().manual_seed(0)), torch.ones(8, 16)
    for scale in (0.01, 0.1, 0.15, 0.3, 1.0):
        policy = torch.distributions.Normal(0 * mask, scale)
        given = {"response_mask": mask, "entropies": policy.entropy(), "continuous": True}
        polgrad.check_batch(policy.log_prob(scale * z), **given)
        polgrad.check_batch(policy.log_prob(policy.mean), **given)
    with pytest.raises(ValueError, match="not logits or probabilities.*continuous=True"):
        polgrad.check_batch(mask, response_mask=mask)
    with pytest.raises(ValueError, match="entropies.*continuous=True"):
        polgrad.check_batch(-mask, response_mask=mask, entropies=-mask)
    with pytest.raises(ValueError, match="finite"):
        polgrad.check_batch(mask / 0, response_mask=mask, continuous=True)
    with pytest.raises(TypeError, match="continuous got"):
        polgrad.check_batch(mask, response_mask=mask, continuous="no")


@pytest.mark.parametrize("continuous", [False, True])
def test_check_batch_refuses_probabilities_whatever_the_actions(continuous):
    p = torch.rand(8, 16, generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(16) < 12).expand(8, 16)
    given = {"old_logprobs": p.masked_fill(~mask, -5), "response_mask": mask}
    with pytest.raises(ValueError, match=r"old_logprobs\[0, 0\].*pass .*log"):
        polgrad.check_batch(p.log(), continuous=continuous, **given)
