"""OpenRLHF: the actor's training step and the experience maker, under the names of its flags."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from polgrad import advantages, aggregation, corrections, kl, ratios, surrogates
from polgrad._parts import Part
from polgrad._tensors import row_sum
from polgrad.conformance.frameworks._deviation import FAR_FROM_REFERENCE, TIED, Deviation
from polgrad.conformance.frameworks._entry import (
    Entry,
    Gap,
    Settings,
    choices,
    option,
    optional,
    pair,
    pick,
)
from polgrad.conformance.frameworks._parts import TOKEN_WITHIN_20, Bounded
from polgrad.core import Algorithm
from polgrad.presets import algorithm


@dataclass(frozen=True)
class Returns:
    """The reward-to-go of a clipped score, then perhaps centred or whitened over the tokens."""

    reward_range: tuple[float, float]
    gamma: float = 1.0
    centre: bool = False
    scale: bool = False

    def __call__(self, token_rewards: Tensor, scores: Tensor, mask: Tensor) -> Tensor:
        return self._returns(token_rewards, scores, scores, mask)

    def _returns(self, rewards: Tensor, scores: Tensor, shaped: Tensor, mask: Tensor) -> Tensor:
        rewards = self._rescored(rewards, scores, shaped, mask)
        return self._whiten(advantages.reward_to_go(rewards, mask, gamma=self.gamma), mask)

    def _rescored(self, rewards: Tensor, scores: Tensor, shaped: Tensor, mask: Tensor) -> Tensor:
        """Token rewards in which the clipped ``shaped`` stands where the score did."""
        penalties = rewards - advantages.place_outcome(scores.nan_to_num(), mask)
        return penalties + advantages.place_outcome(shaped.clamp(*self.reward_range), mask)

    def _whiten(self, x: Tensor, mask: Tensor) -> Tensor:
        def mean(y: Tensor) -> Tensor:
            return (y * mask).sum() / mask.sum().clamp(min=1)

        x = x - mean(x) if self.centre else x
        return x / mean(x.square()).clamp(min=1e-8).sqrt() if self.scale else x


@dataclass(frozen=True)
class BatchReturns(Returns):
    """The batch's mean score is subtracted before the clip."""

    def __call__(self, token_rewards: Tensor, scores: Tensor, mask: Tensor) -> Tensor:
        return self._returns(token_rewards, scores, scores - scores.nanmean(), mask)


@dataclass(frozen=True)
class GroupReturns(Returns):
    """A group advantage is taken of the scores before the clip, and before any KL penalty."""

    advantage: Part = advantages.rloo

    def __call__(  # type: ignore[override]
        self, token_rewards: Tensor, scores: Tensor, mask: Tensor, group_ids: Tensor
    ) -> Tensor:
        shaped = self.advantage(scores, group_ids=group_ids)
        return self._returns(token_rewards, scores, shaped, mask)


@dataclass(frozen=True)
class ClippedGAE(Returns):
    """GAE takes the place of the reward-to-go."""

    lam: float = 1.0

    def __call__(  # type: ignore[override]
        self, token_rewards: Tensor, scores: Tensor, mask: Tensor, values: Tensor
    ) -> Tensor:
        rewards = self._rescored(token_rewards, scores, scores, mask)
        return self._whiten(advantages.gae(rewards, values, mask, self.gamma, self.lam)[0], mask)


@dataclass(frozen=True)
class GeometricGate:
    """Each token's own weight, in responses whose geometric mean lies in ``[floor, cap]``."""

    cap: float
    floor: float

    def __call__(self, rollout_log_ratio: Tensor, mask: Tensor) -> Tensor:
        mean = (row_sum(rollout_log_ratio) / row_sum(mask)).exp()
        return torch.where((mean >= self.floor) & (mean <= self.cap), rollout_log_ratio.exp(), 0.0)


def _fixed_ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.detach().clamp(max=math.log(10))  # a weight, not a function to climb


def _advantage(s: Settings) -> Returns:
    bounds, gamma, scale = pair(s, "clip_range"), s["gamma"], not s["no_std_norm"]
    advantages.GAE(gamma, s["lambd"])  # checks the constants
    centred = advantages.GRPO(scale=False)
    options = {
        "gae": ClippedGAE(bounds, gamma, True, scale, s["lambd"]),
        "reinforce": Returns(bounds, gamma, True, scale),
        "reinforce_baseline": GroupReturns(bounds, 1.0, True, scale, centred),
        "rloo": GroupReturns(bounds, advantage=advantages.rloo),
        "group_norm": GroupReturns(bounds, advantage=advantages.GRPO(eps=1e-9)),
        "dr_grpo": GroupReturns(bounds, advantage=centred),
        "flash_reinforce": BatchReturns(bounds),
    }
    chosen: Returns = pick(s, "advantage.estimator", options)
    return chosen


def _correction(s: Settings) -> Part | None:
    if s["is_correction_level"] == "off":
        return None
    pick(s, "is_correction_gating", {"ratio": None})
    bounds = s["is_correction_threshold"]
    one = isinstance(bounds, list | tuple) and len(bounds) == 1
    floor, cap = (0.0, bounds[0]) if one else pair(s, "is_correction_threshold")
    modes = {"token": {"mask": corrections.Masked, "clip": corrections.Truncated}}
    level = pick(s, "is_correction_level", {**modes, "seq": {"mask": GeometricGate}, "off": None})
    built: Part = pick(s, "is_correction_mode", level)(cap, floor)
    return built


def _mean(s: Settings) -> Part:
    options = {
        "token-mean": aggregation.token_mean,
        "seq-mean-token-mean": aggregation.sequence_mean,
    }
    asked: Part = pick(s, "loss_agg_mode", options)
    return aggregation.sequence_mean if s["policy_loss_type"] == "gspo" else asked


def _penalty(s: Settings) -> kl.InLoss | kl.InReward:
    estimator = Bounded(pick(s, "kl.estimator", {"k1": kl.k1, "k2": kl.k2, "k3": kl.k3}))
    if not s["use_loss"]:
        return kl.InReward(s["init_coef"], estimator)
    mean = aggregation.token_mean
    if s["unbiased_gradient"]:
        return kl.InLoss(s["init_coef"], kl.k2, ratio=_fixed_ratio, aggregation=mean)
    return kl.InLoss(s["init_coef"], estimator, aggregation=mean)


def _translate(s: Settings) -> Algorithm:
    band = pair(s, "eps_clip_low_high") if s["eps_clip_low_high"] else (s["eps_clip"],) * 2
    advantage, notes = _advantage(s), []
    if advantage.gamma < 1 or (isinstance(advantage, ClippedGAE) and advantage.lam < 1):
        notes.append("The advantages differ if the mask has holes, which OpenRLHF discounts over.")
    if s["use_loss"] and s["unbiased_gradient"]:
        notes.append("Only the gradient is OpenRLHF's. Its loss reports the chosen KL estimator.")
    return Algorithm(
        advantage=advantage,
        ratio=pick(s, "policy_loss_type", {"ppo": TOKEN_WITHIN_20, "gspo": ratios.sequence}),
        surrogate=surrogates.Clip(band[0], band[1], s["dual_clip"]),
        aggregation=_mean(s),
        correction=_correction(s),
        kl=_penalty(s),
        entropy_coef=optional(s, "entropy_coef", 0.0),
        notes=tuple(notes),
    )


_SHAPING = "it changes the rewards: apply it to them first"

OPENRLHF = Entry(
    "openrlhf",
    {
        "actor.policy_loss_type": "ppo",
        "actor.loss_agg_mode": "token-mean",
        "actor.eps_clip": 0.2,
        "actor.eps_clip_low_high": None,
        "actor.dual_clip": None,
        "actor.entropy_coef": None,
        "algo.advantage.estimator": "gae",
        "algo.advantage.gamma": 1,
        "algo.advantage.lambd": 1,
        "algo.advantage.no_std_norm": False,
        "algo.advantage.is_correction_level": "off",
        "algo.advantage.is_correction_mode": "mask",
        "algo.advantage.is_correction_gating": "ratio",
        "algo.advantage.is_correction_threshold": [0.5, 5.0],
        "algo.kl.init_coef": 0.01,
        "algo.kl.estimator": "k1",
        "algo.kl.use_loss": False,
        "algo.kl.unbiased_gradient": False,
        "algo.kl.target": None,
        "reward.clip_range": (-10, 10),
        "reward.overlong_buffer_len": None,
        "reward.stop_properly_penalty_coef": None,
    },
    _translate,
    (
        choices("is_correction_gating", ["binary_kl", "tv"], "they read probabilities, not ratios"),
        Gap(
            "gspo with is_correction_level",
            "it swaps a stream: pass the rollout's log-probabilities as old_logprobs",
            lambda s: s["policy_loss_type"] == "gspo" and s["is_correction_level"] != "off",
        ),
        option("kl.target", None, "the coefficient depends on earlier steps"),
        option("overlong_buffer_len", None, _SHAPING),
        option("stop_properly_penalty_coef", None, _SHAPING),
        Gap(
            "entropy_coef, unless the loss is a token mean",
            "the bonus would need an aggregation of its own",
            lambda s: s["entropy_coef"] and _mean(s) is not aggregation.token_mean,
        ),
    ),
)
ENTRIES = (OPENRLHF,)

_GROUPS = {"advantage.estimator": "group_norm"}
_NO_KL = {"init_coef": 0}
_UNCLIPPED = {"clip_range": (-(10**9), 10**9)}
_MEAN = {"loss_agg_mode": "seq-mean-token-mean"}
_GRPO = {**_GROUPS, **_MEAN, "use_loss": True, "kl.estimator": "k3", "init_coef": 0.04}
_GSPO = {**_GROUPS, **_NO_KL, "policy_loss_type": "gspo", "eps_clip_low_high": (3e-4, 4e-4)}
_TIS = {"is_correction_level": "token", "is_correction_mode": "clip"}
_KL_MEAN = kl.InLoss(0.04, kl.k3, aggregation=aggregation.token_mean)
_FREE = (-math.inf, math.inf)

RECIPES = (
    OPENRLHF.recipe(
        "ppo",
        {"gamma": 0.99, "lambd": 0.95, **_NO_KL, **_UNCLIPPED},
        "advantages are whitened",
        advantage=ClippedGAE(_FREE, 0.99, centre=True, scale=True, lam=0.95),
    ),
    OPENRLHF.recipe(
        "reinforce_pp",
        {"advantage.estimator": "reinforce", **_MEAN, "init_coef": 0.001, **_UNCLIPPED},
        "whitening omits Bessel's correction",
        advantage=Returns(_FREE, centre=True, scale=True),
    ),
    OPENRLHF.recipe("grpo", {**_GRPO, **_UNCLIPPED}, "the KL term is a token mean", kl=_KL_MEAN),
    OPENRLHF.recipe("dapo", {**_GROUPS, **_NO_KL, "eps_clip_low_high": (0.2, 0.28), **_UNCLIPPED}),
    OPENRLHF.recipe("gspo", {**_GSPO, **_UNCLIPPED}),
    OPENRLHF.recipe(
        "grpo_tis",
        {**_GRPO, **_TIS, "is_correction_threshold": (0, 10), **_UNCLIPPED},
        "the KL term is a token mean",
        kl=_KL_MEAN,
    ),
)

DEVIATIONS = (
    Deviation(
        name="openrlhf-reward-clip",
        framework="openrlhf",
        settings={"advantage.estimator": "dr_grpo"},
        summary="Rewards are clipped to ±10 after the baseline, so a group need not sum to 0.",
        reference=algorithm("dr_grpo", max_length=4),
        given={"rewards": [100, 0, 0, 0]},
        quantity="advantages",
        remedy=_UNCLIPPED,
    ),
    Deviation(
        name="openrlhf-kl-token-mean",
        framework="openrlhf",
        settings=_GRPO,
        summary="The KL term takes the token mean, whatever the policy term takes.",
        reference=algorithm("grpo"),
        given={"advantages": [0, 0], "log_ratio": [[0], [0, 0, 0]], "ref_gap": -1},
    ),
    Deviation(
        name="openrlhf-k3-clamp",
        framework="openrlhf",
        settings=_GRPO,
        summary="k3 is clamped at 10, so a token far below the reference is not pulled back.",
        reference=algorithm("grpo"),
        given=FAR_FROM_REFERENCE,
    ),
    Deviation(
        name="openrlhf-tis-floor",
        framework="openrlhf",
        settings=_TIS,
        summary="The truncated rollout weight is also clipped from below, at 0.5.",
        reference=algorithm("grpo_tis", tis_cap=5, beta=0),
        given={"advantages": [1], "log_ratio": [[0]], "rollout_ratio": [[0.1]]},
        remedy={"is_correction_threshold": (0, 5)},
    ),
    Deviation(
        name="openrlhf-gspo-rollout",
        framework="openrlhf",
        settings={**_GSPO, **_TIS},
        summary="With a correction on, GSPO takes its ratio against the rollout, and no weight.",
        reference=algorithm("gspo").replace(correction=corrections.Truncated(5, 0.5)),
        given={"advantages": [1], "log_ratio": [[0]], "rollout_ratio": [[1.01]]},
    ),
    Deviation(
        name="openrlhf-gae-holes",
        framework="openrlhf",
        settings={"gamma": 0.9, "lambd": 0.5, "no_std_norm": True},
        summary="GAE treats a masked token, such as a tool's output, as a step of value 0.",
        reference=algorithm("ppo").replace(
            advantage=ClippedGAE(_FREE, gamma=0.9, centre=True, lam=0.5)
        ),
        given={"rewards": [1], "values": [[0.5, None, None, 0.5]]},
        quantity="advantages",
    ),
    Deviation(
        name="openrlhf-tied-rewards",
        framework="openrlhf",
        settings=_GROUPS,
        summary="Tied rewards get the rounding error of their mean, divided by its own deviation.",
        reference=algorithm("grpo"),
        given=TIED,
        quantity="advantages",
    ),
)
