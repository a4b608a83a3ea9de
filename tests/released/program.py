"""A reader's program, written from the docs of release 0.1.0. It prints its results as JSON.

``results.json`` is what it printed under that release. Neither file may change.
"""

import json

import sympy as sp
import torch

import polgrad
from polgrad import advantages, aggregation, diagnostics, kl, plots, tokens, toys, verify
from polgrad.conformance import assert_conforms, frameworks, identify
from polgrad.rewards import RewardFunction

results = {}
batch = toys.example_batch()
mask, streams = batch.mask, batch.streams
critic = {"values": batch.values, "old_logprobs": batch.old_logprobs}


def step(algo):
    A = algo.advantages(
        batch.rewards, group_size=4, response_mask=mask, ref_logprobs=batch.ref_logprobs, **critic
    )
    logprobs = batch.logprobs.clone().requires_grad_()
    loss = algo.loss(logprobs, advantages=A, **streams)
    loss.backward()
    return [A.sum().item(), A.abs().sum().item(), loss.item(), *logprobs.grad[mask].tolist()]


# Every preset, and algorithms made of parts.
for name in [
    *("reinforce", "ppo", "rloo", "reinforce_pp", "grpo", "dr_grpo", "dapo", "gspo"),
    *("gspo_token", "cispo", "grpo_tis", "sapo", "gmpo", "quatro"),
]:
    assert name in polgrad.ALGORITHMS
    results[name] = step(polgrad.algorithm(name, **{"max_length": 8} if name == "dr_grpo" else {}))

dapo = polgrad.algorithm("dapo")
results["replaced"] = step(
    dapo.replace(
        aggregation=aggregation.sequence_mean,
        correction=polgrad.corrections.Masked(1.2),
        kl=kl.InLoss(0.1, kl.k2),
    )
)
mine = polgrad.Algorithm(
    advantage=lambda rewards, group_ids: advantages.rloo(rewards, group_ids=group_ids),
    surrogate=lambda log_ratio, advantages: log_ratio.exp().sqrt() * advantages,
    aggregation=lambda mask, totals: mask / totals.tokens,
)
results["own parts"] = step(mine)

# Micro-batches, GAE and the critic's loss.
A = dapo.advantages(batch.rewards, group_ids=["q", "q", "r", "q"])
n_tokens, n_rows, processes = totals = polgrad.batch_totals(mask)
results["totals"] = [int(n_tokens), int(n_rows), processes]
results["micro-batches"] = [
    dapo.loss(
        batch.logprobs[rows],
        advantages=A[rows],
        totals=totals,
        **{name: x[rows] for name, x in streams.items()},
    ).item()
    for rows in (slice(0, 1), slice(1, 4))
]
polgrad.check_batch(batch.logprobs, advantages=A, **streams)
estimates, targets = advantages.gae(batch.rewards, batch.values, mask, 0.9, 0.8)
results["gae"] = estimates[mask].tolist()
results["value loss"] = polgrad.value.loss(batch.values, targets, mask).item()

# Tokens and rewards.
ids = torch.tensor([[1, 3, 2, 0], [3, 2, 1, 1]])
results["logprobs"] = tokens.logprobs(torch.arange(32.0).view(2, 4, 4).sin(), ids).tolist()
results["mask"] = tokens.response_mask(ids, 2, pad_token_id=0).tolist()
reward = RewardFunction(lambda response, answer: response == answer, "2x-1")
results["rewards"] = reward(prompts=["2+2?"] * 2, completions=["4", "5"], answer=["4"] * 2)

# Toys, diagnostics and conformance.
task = toys.bandit([1.0, 0.0, 0.5])
update = toys.expected_update(dapo, task, task.uniform(), group_size=3)
results["expected update"] = [update.mean.tolist(), update.true_gradient.tolist()]
ess = diagnostics.ess(batch.logprobs, old_logprobs=batch.old_logprobs, response_mask=mask)
results["ess"] = ess.to_dict()["size"]
clips = diagnostics.clip_report(dapo, batch.logprobs, advantages=A, **streams)
results["clipped"] = clips.shares["clipped"]
trend = diagnostics.entropy_trend([2 - (t >= 60) + 0.01 * (t * t % 7) for t in range(100)])
results["entropy"] = [trend.alarm, trend.changepoint, round(trend.shift, 1)]
assert_conforms(dapo.loss, dapo)
results["identified"] = identify(dapo.loss).algorithm
results["trl"] = step(frameworks.equivalent("trl"))


# The checks.
def objective(responses):
    terms = [sp.sqrt(ratio) * A for row in responses for ratio, A in map(unpack, row)]
    return sum(terms) / len(terms)


def unpack(token):
    logp, old, _ref, _rollout, A, _entropy = token
    return sp.exp(logp - old), A


verify.cross_check(objective, mine)
r = sp.Symbol("r", positive=True)
gate = verify.derivative(sp.Min(r, 2) * verify.sg(r), r)
results["proof"] = str(
    verify.assert_equal(gate, sp.Piecewise((r, r < 2), (0, True)), "g", shown="r")
)
verify.gradcheck(lambda x: (x.detach() * x.sin()).sum(), batch.values, atol=1e-6)
verify.assert_quoted("33%", 1 / 3)
results["golden"] = verify.golden_case("grpo").loss
results["table"] = str(plots.table(["a", "b"], [[1, 0.5]], digits=2))

print(json.dumps(results))
