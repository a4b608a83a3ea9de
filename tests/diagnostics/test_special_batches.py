"""Tokens that are ruled out, batches with no signal, and the densities of continuous actions."""

import math

import pytest
import torch

import polgrad
from polgrad import diagnostics
from polgrad.diagnostics import diagnose

X, MASK = -torch.ones(4, 3), torch.ones(4, 3)
ZERO = [-math.inf, torch.finfo(torch.float32).min]


def at(value):
    x = X.clone()
    x[1, 2] = value
    return x


def problems(report):
    return {finding.name: finding.text for finding in report.problems}


@pytest.mark.parametrize("value", ZERO)
@pytest.mark.parametrize(
    "sides", [["old_logprobs"], ["rollout_logprobs"], ["old_logprobs", "rollout_logprobs"]], ids=str
)
def test_a_token_that_either_side_rules_out_is_reported(sides, value):
    given = {"old_logprobs": X, "rollout_logprobs": X} | dict.fromkeys(sides, at(value))
    result = diagnostics.mismatch(**given, response_mask=MASK)
    assert (result.tokens, result.ruled_out, result.invalid) == (11, 1, 0)
    assert result.outliers == (len(sides) == 1) and "agree" not in str(result)
    text = problems(diagnose(X, **given, response_mask=MASK))["engine"]
    assert all(
        f"`{side}` rules out 1 of the live tokens, first at [1, 2]" in text for side in sides
    )


def test_a_side_that_rules_out_everything_is_not_an_empty_batch():
    report = diagnose(X, rollout_logprobs=X - math.inf, response_mask=MASK)
    assert report.mismatch.ruled_out == 12 and "rules out 12" in problems(report)["engine"]
    assert "`rollout_logprobs` rules out 12" in str(report.entropy)


def each_result(x, mask):
    given = {"response_mask": mask}
    for new, old in ((x, X), (X, x)):
        yield diagnostics.mismatch(new, rollout_logprobs=old, **given)
        yield diagnostics.ess(new, old_logprobs=old, **given)
        yield diagnostics.clip_report(
            polgrad.algorithm("ppo"), new, old_logprobs=old, advantages=torch.ones(4), **given
        )
    yield diagnostics.token_entropy(x, **given)


@pytest.mark.parametrize("value", [*ZERO, math.nan, math.inf])
def test_no_result_drops_a_live_token_in_silence_or_mentions_a_masked_one(value):
    for result in each_result(at(value), MASK):
        assert (result.ruled_out, result.invalid) == ((1, 0) if value in ZERO else (0, 1))
        assert str(result).endswith("first at [1, 2].")
    for result in each_result(at(value), at(0) != 0):
        assert (result.ruled_out, result.invalid, result.caveat) == (0, 0, "")


def test_the_reference_kl_says_what_it_left_out():
    report = diagnose(X, ref_logprobs=at(-math.inf), response_mask=MASK)
    assert "`ref_logprobs` rules out 1" in report.findings[-1].text


def test_a_token_that_the_policy_rules_out_has_a_ratio_of_zero():
    given = {"old_logprobs": X, "response_mask": MASK}
    for per, share in (("response", 3 / 4), ("token", 11 / 12)):
        result = diagnostics.ess(at(-math.inf), per=per, **given)
        assert result.share == pytest.approx(share)
        assert result.log_mean_ratio == pytest.approx(math.log(share))
    assert diagnostics.sliding_ess(at(-math.inf), window=2, **given).tolist() == [0.5, 0.5, 1]
    assert "ratios" in problems(diagnose(at(-math.inf), **given))


def test_a_window_with_an_infinite_ratio_has_no_share():
    shares = diagnostics.sliding_ess(X, old_logprobs=at(-math.inf), response_mask=MASK, window=2)
    assert shares.isnan().tolist() == [True, True, False]


@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 3)])
@pytest.mark.parametrize("engine", [None, X - 0.1], ids=["no engine", "engine"])
def test_zero_advantages_are_flagged_whatever_the_algorithm(preset, shape, engine):
    mask, advantages = MASK.clone(), torch.zeros(shape)
    mask[3], advantages[3] = 0, 7
    given = {"old_logprobs": X - 0.1, "rollout_logprobs": engine, "response_mask": mask}
    found = problems(diagnose(X, advantages=advantages, algo=preset, **given))
    assert "teaches nothing" in found["clipping"]
    report = diagnose(X, advantages=advantages - 1, algo=preset, **given)
    assert "Every advantage is 0" not in str(report)


def test_tied_rewards_are_flagged_under_a_stabiliser():
    given = {"old_logprobs": X - 0.1, "rewards": torch.ones(4), "group_size": 2}
    report = diagnose(X, response_mask=MASK, algo=polgrad.algorithm("quatro"), **given)
    assert report.clipping.no_signal and not report.clipping.silent.any()
    assert "clipping" in problems(report)


@pytest.mark.parametrize("exact", [False, True])
def test_densities_are_no_problem_once_they_are_declared(exact):
    policy = torch.distributions.Normal(torch.zeros(8, 16), 0.1)
    x = policy.log_prob(0.1 * torch.randn(8, 16, generator=torch.Generator().manual_seed(0)))
    given = {"old_logprobs": x, "rollout_logprobs": x, "response_mask": torch.ones(8, 16)}
    given["entropies"] = policy.entropy() if exact else None
    declared, found = diagnose(x, continuous=True, **given), problems(diagnose(x, **given))
    assert not declared.problems and declared.entropy.mean < 0
    assert list(found) == ["values", "entropy"]
    assert all("continuous=True" in text and "exploring" not in text for text in found.values())


@pytest.mark.parametrize("continuous", [False, True])
def test_probabilities_are_flagged_whatever_the_actions(continuous):
    p = torch.rand(8, 16, generator=torch.Generator().manual_seed(0))
    assert "values" in problems(diagnose(p, response_mask=p > 0.1, continuous=continuous))
