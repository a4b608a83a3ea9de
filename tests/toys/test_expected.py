import itertools
import math
import random

import numpy as np
import pytest
import torch

import polgrad
from polgrad import advantages, kl, toys
from polgrad.verify import assert_close

GRPO = polgrad.algorithm("grpo", beta=0).replace(advantage=advantages.GRPO(eps=0))


def factor(algo, size, p):
    logits = torch.tensor([[p, 1 - p]], dtype=torch.float64).log()
    update = toys.expected_update(algo, toys.bandit([1.0, 0.0]), logits, group_size=size)
    return update.mean[0, 0] / update.true_gradient[0, 0]


@pytest.mark.parametrize(
    ("size", "hard", "even"),
    [
        (2, 0.707106781, 0.707106781),
        (4, 1.463826859, 1.399519053),
        (8, 2.177353734, 1.735807198),
        (64, 3.229244513, 1.968623876),
    ],
)
def test_known_factors(size, hard, even):
    assert_close([factor(GRPO, size, 0.1), factor(GRPO, size, 0.5)], [hard, even], atol=1e-9)
    centred = GRPO.replace(advantage=advantages.GRPO(scale=False))
    assert_close(factor(centred, size, 0.1), 1 - 1 / size)
    assert_close(factor(polgrad.algorithm("rloo", beta=0), size, 0.1), 1)


def test_grpos_factor_tends_to_the_arcsines_slope():
    assert_close(factor(GRPO, 1024, 0.1), 1 / math.sqrt(0.1 * 0.9), rtol=3e-3)


def by_brute_force(algo, task, size, logits, old, ref, rollout, values):
    rows = [(task.responses.prompts == i).nonzero()[:, 0].tolist() for i in range(len(task.starts))]
    updates, chances = [], []
    for chosen in map(list, itertools.product(*(r for r in rows for _ in range(size)))):
        batch, theta = task.responses.select(chosen), logits.clone().requires_grad_()
        given = {"old_logprobs": batch.logprobs(old), "ref_logprobs": batch.logprobs(ref)}
        given["response_mask"] = batch.mask
        A = algo.advantages(batch.rewards, group_size=size, values=batch.at_states(values), **given)
        engine = batch.logprobs(rollout)
        algo.loss(batch.logprobs(theta), advantages=A, rollout_logprobs=engine, **given).backward()
        updates.append(-theta.grad)
        chances.append(engine.sum().exp())
    updates, chances = torch.stack(updates), torch.stack(chances)[:, None, None]
    mean = (chances * updates).sum(0)
    return mean, (chances * (updates - mean) ** 2).sum(0)


def check(algo, task, size):
    generator = torch.Generator().manual_seed(0)
    logits, old, ref, rollout = 0.4 * torch.randn(4, *task.shape, generator=generator).double()
    others = {"old_logits": old, "ref_logits": ref, "rollout_logits": rollout, "values": ref[:, 0]}
    update = toys.expected_update(algo, task, logits, group_size=size, **others)
    mean, variance = by_brute_force(algo, task, size, logits, *others.values())
    assert_close(update.mean, mean)
    assert_close(update.variance, variance)


def test_every_preset_matches_a_plain_sum(preset):
    check(preset, toys.language_model(lambda y: y.count("a") % 2, letters="a"), 2)


def test_several_prompts_match_a_plain_sum():
    check(polgrad.algorithm("reinforce_pp"), toys.bandit([[1, 0], [0, 5]]), 3)


@pytest.mark.parametrize(
    "advantage",
    [lambda rewards: rewards - rewards[0], lambda rewards: rewards - rewards.max().item()],
    ids=["depends on order", "reads values"],
)
def test_awkward_parts_match_a_plain_sum(advantage):
    check(GRPO.replace(advantage=advantage), toys.chain(), 2)


OWN = torch.Generator(), random.Random(), np.random.default_rng(), np.random.RandomState()
SOURCES = {
    "torch": lambda: torch.rand(()),
    "torch, own": lambda: torch.rand((), generator=OWN[0]),
    "Python": lambda: random.random(),
    "Python, own": lambda: OWN[1].random(),
    "NumPy": lambda: np.random.rand(),
    "NumPy, own": lambda: OWN[2].random(),
    "NumPy, own state": lambda: OWN[3].rand(),
}
PLACES = {
    "surrogate": lambda f: {"surrogate": lambda logprobs, advantages: logprobs * advantages * f()},
    "advantage": lambda f: {"advantage": lambda rewards: rewards * f()},
    "reads values": lambda f: {"advantage": lambda rewards: rewards.max().item() * rewards * f()},
    "ratio": lambda f: {"ratio": lambda log_ratio: log_ratio * f()},
    "aggregation": lambda f: {"aggregation": lambda mask: mask * f()},
    "correction": lambda f: {"correction": lambda mask: mask * f()},
    "kl": lambda f: {"kl": kl.InLoss(0.1, lambda x: x * f())},
}


def global_states():
    return torch.get_rng_state().tolist(), random.getstate(), str(np.random.get_state())


@pytest.mark.parametrize(
    ("source", "place"), list(zip(SOURCES, PLACES)) + list(zip(SOURCES, ["reads values"] * 2))
)
def test_a_random_part_is_refused_however_seldom_it_acts(source, place):
    algo = GRPO.replace(**PLACES[place](lambda: 1.0 * (SOURCES[source]() > 1e-12)))
    before = global_states()
    with pytest.raises(ValueError, match="algo has a random part.*toys.train"):
        factor(algo, 2, 0.5)
    assert global_states() == before


def test_noise_from_a_generator_made_on_the_spot_is_refused():
    with pytest.raises(ValueError, match="changes from call to call"):
        factor(
            GRPO.replace(**PLACES["advantage"](lambda: np.random.default_rng().random())), 2, 0.5
        )


def test_a_part_that_draws_only_on_a_rare_batch_is_refused():
    def rare(rewards):
        return rewards * (random.random() if rewards.sum().item() == 20 else 1)

    with pytest.raises(ValueError, match="Python's global generator"):
        factor(GRPO.replace(advantage=rare), 20, 0.5)


def test_noise_that_is_switched_off_is_accepted():
    dropout = torch.nn.Dropout().eval()
    dropout.generator = torch.Generator()
    algo = GRPO.replace(ratio=lambda log_ratio: dropout(log_ratio))
    assert_close(factor(algo, 2, 0.5), factor(GRPO, 2, 0.5))


def test_a_sum_too_large_is_refused_with_its_size():
    task = toys.language_model(len, max_length=4)
    with pytest.raises(ValueError, match=f"{math.comb(31 + 15, 16):,} batches"):
        toys.expected_update(GRPO, task, task.uniform(), group_size=16)


def test_a_critic_is_required_where_it_is_used():
    with pytest.raises(ValueError, match="values is missing"):
        toys.expected_update(polgrad.algorithm("ppo"), toys.chain(), torch.zeros(3, 2))


def test_angle_and_bias():
    update = toys.Update(torch.tensor([1.0, 1.0]), torch.zeros(2), torch.tensor([2.0, 0.0]))
    assert update.angle == pytest.approx(45) and update.bias.tolist() == [-1, 1]
