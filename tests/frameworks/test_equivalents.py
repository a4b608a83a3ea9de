"""Each framework's own code against the algorithm that the package says it equals."""

from unittest import mock

import pytest
import runners
import torch
from cases import CASES, Case, resolved
from record import example_run, same

from polgrad import conformance, kl
from polgrad.conformance import _advantages, _conforms, frameworks

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)


def setting(case, ending):
    return next((v for k, v in case.settings.items() if k.endswith(ending)), None)


@pytest.fixture
def sized(case, monkeypatch):
    """The largest batches, which frameworks loop over, are run at the default settings alone."""
    largest = ("4096 rows", "a row of 32768 tokens", "a step of 66,000 tokens", "a group of 1024")

    def smaller(batches):
        return (batch for batch in batches if batch.name not in largest)

    if case.settings:
        of_losses, of_rewards = tuple(smaller(conformance.loss_batches())), _advantages._batches
        monkeypatch.setattr(_conforms, "loss_batches", lambda: of_losses)
        monkeypatch.setattr(_advantages, "_batches", lambda holes: smaller(of_rewards(holes)))


@each_case
def test_loss_and_gradient(case, sized):
    fn = runners.of(case.framework).loss(*case)
    report = conformance.assert_conforms(
        lambda logprobs, **streams: fn(logprobs, **streams),  # an equivalent is of one micro-batch
        frameworks.equivalent(*case),
        # For these, the equivalent's notes or the gaps say what is left out.
        value=not setting(case, "unbiased_gradient"),
        per_token_advantages=False if setting(case, "loss_mode") == "geo_mean" else None,
    )
    owed = {batch.name for batch in _conforms.loss_batches() if not batch.has_token_advantages}
    assert owed <= set(report.batches), report


def test_verl_raises_when_its_rollout_band_drops_every_token():
    fn = runners.of("verl").loss(
        "verl", resolved("verl", {"rollout_is": "token", "rollout_is_threshold": "0.5_5.0"})
    )
    batch = conformance.loss_batches()[0]
    with pytest.raises(ZeroDivisionError):
        fn(batch.logprobs, **batch.replace(rollout_logprobs=batch.logprobs - 2).streams)


def advantage_cases():
    """One case for each way of computing advantages. Liger has none."""
    distinct = {}
    for case in CASES:
        algo = frameworks.equivalent(*case)
        penalty = algo.kl if isinstance(algo.kl, kl.InReward) else None
        key = case.framework, setting(case, "estimator"), algo.advantage, penalty
        distinct.setdefault(key, case)
    return [case for case in distinct.values() if case.framework != "liger"]


@pytest.mark.parametrize("case", advantage_cases(), ids=lambda case: case.id)
def test_advantages(case, sized):
    fn, algo = runners.of(case.framework).advantages(*case), frameworks.equivalent(*case)
    holes = not any("holes" in note for note in algo.notes)
    conformance.assert_advantages_conform(fn, algo, holes=holes)

    # That check forgives the epsilon in a denominator. Rewards of its own size reveal it.
    zeros, mask = torch.zeros(4, 2), torch.ones(4, 2)
    given = {"response_mask": mask, "values": zeros, "old_logprobs": zeros, "ref_logprobs": zeros}
    for size in (1e-4, 1e-6, 1e-8):
        rewards = torch.tensor([size, 0, 0, 0])
        got, expected = (
            f(rewards, group_size=4, **given).reshape(4, -1) * mask for f in (fn, algo.advantages)
        )
        torch.testing.assert_close(got.float(), expected, rtol=1e-3, atol=1e-4 * size)


@each_case
def test_the_record_is_what_the_framework_returns(case):
    run = frameworks.recorded(case.framework).run(*case)
    for name, x in example_run(case).items():
        assert same(x, getattr(run, name)), name


@pytest.mark.parametrize("name", frameworks.NAMES)
def test_the_defaults_are_the_frameworks(name):
    actual = runners.of(name).defaults(name)
    assert frameworks.defaults(name) == {key: actual[key] for key in frameworks.defaults(name)}


@pytest.mark.parametrize("name", ["verl", "openrlhf"])
def test_every_registered_choice_is_run_or_listed_as_uncovered(name):
    for key, values in runners.of(name).CHOICES.items():
        tried = {setting(case, key) for case in CASES if case.framework == name}
        (default,) = (v for k, v in frameworks.defaults(name).items() if k.endswith(key))
        for value in set(values) - tried - {default}:
            with pytest.raises(frameworks.NotCovered):
                frameworks.equivalent(name, {key: value})


@pytest.mark.parametrize("fused", [True, False])
def test_agilerl_takes_the_path_that_it_is_asked_to(fused, monkeypatch):
    kernel = runners.of("agilerl").grpo.LigerFusedLinearGRPOFunction
    spy = mock.Mock(wraps=kernel.apply)
    monkeypatch.setattr(kernel, "apply", spy)
    example_run(Case("agilerl", {} if fused else {"use_liger_loss": False}))
    assert spy.called == fused
