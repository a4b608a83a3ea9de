"""``Algorithm``: a frozen composition of parts, from rewards to a loss."""

import dataclasses
import textwrap
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from polgrad import _checks, _parts, _streams, ratios
from polgrad._parts import Part
from polgrad._streams import weighted_sum
from polgrad._tensors import (
    live_tokens,
    masked,
    mute,
    row_sum,
    times,
    with_gradients,
    working_dtype,
)
from polgrad.advantages._groups import Labels, group_index
from polgrad.advantages._rewards import read_rewards, to_last_token
from polgrad.aggregation import Totals, _denominators, sequence_mean, token_mean
from polgrad.kl import InLoss, InReward

__all__ = ["Algorithm"]


@dataclass(frozen=True, kw_only=True, repr=False)
class Algorithm:
    r"""A policy-gradient algorithm, as a choice of parts. Its loss is

    .. math:: \sum_{i,t} \alpha_{it}\big(-u_{it} f(r_{it}, A_{it}) + \beta k_{it} - c_H H_{it}\big)

    with aggregation weight :math:`\alpha`, rollout correction :math:`u`, surrogate :math:`f`,
    ratio :math:`r`, advantage :math:`A`, KL estimate :math:`k` and entropy :math:`H`.

    A part is any function. It asks for its inputs by naming them as parameters, out of those
    listed here for its kind. Inputs are 0 at masked tokens, and ``mask`` is 0/1 in their dtype.
    """

    advantage: Part
    """From ``rewards`` (``[B]``), ``token_rewards`` (``[B, T]``), ``scores`` (``[B]``, before any
    KL penalty), ``values``, ``group_ids`` and ``mask``. Returns ``[B]`` or ``[B, T]``."""
    surrogate: Part
    """From ``log_ratio``, ``advantages``, ``logprobs`` and ``mask``. Returns the objective."""
    ratio: Part = ratios.token
    """From the tokens' ``log_ratio`` and ``mask``. Returns the surrogate's log-ratio."""
    aggregation: Part = token_mean
    """From ``mask`` and ``totals``. Returns the tokens' weights: ``[B, T]``, ``[B, 1]`` or one."""
    correction: Part | None = None
    """From ``rollout_log_ratio`` and ``mask``. Returns a weight on the surrogate."""
    kl: InLoss | InReward | None = None
    """The penalty towards a reference policy."""
    entropy_coef: float = 0.0
    """The weight :math:`c_H` of the entropy bonus."""
    name: str = field(default="custom", compare=False)
    notes: tuple[str, ...] = field(default=(), compare=False)
    """Paragraphs for :meth:`describe`."""
    _bound: dict[str, tuple[Part, tuple[str, ...]]] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        _checks.number("entropy_coef", self.entropy_coef, at_least=0)
        if not isinstance(self.kl, InLoss | InReward | None):
            raise TypeError(f"kl got {self.kl!r}; pass kl.InLoss(...), kl.InReward(...) or None")
        if self.kl is not None and self.kl.beta == 0:
            object.__setattr__(self, "kl", None)
        parts = {kind: getattr(self, kind) for kind in _parts.OFFERED}
        if self.correction is None:
            del parts["correction"]
        if isinstance(self.kl, InLoss):
            usual = sequence_mean if self.kl.per_response else self.aggregation
            parts["kl aggregation"] = self.kl.aggregation or usual
            if self.kl.ratio is not None:
                parts["kl ratio"] = self.kl.ratio
        bound = {k: (p, _parts.inputs(k.removeprefix("kl "), p)) for k, p in parts.items()}
        object.__setattr__(self, "_bound", bound)

    def replace(self, **changes: Any) -> "Algorithm":
        """A copy with other parts: ``algo.replace(aggregation=aggregation.token_mean)``.

        The notes describe the old parts, so changing a part drops them.
        """
        name = self.name.removesuffix(" (modified)") + " (modified)"
        notes = self.notes if changes.keys() <= {"name"} else ()
        return dataclasses.replace(self, **{"name": name, "notes": notes, **changes})

    @property
    def needs(self) -> frozenset[str]:
        """The optional arguments of :meth:`advantages` and :meth:`loss` that this algorithm uses.

        ``"group_ids"`` stands for either way of giving groups.
        """
        needs = {"values", "group_ids"}.intersection(self._bound["advantage"][1])
        if isinstance(self.kl, InReward):
            needs |= {"old_logprobs", "ref_logprobs"}
        needs |= {stream for name in self._inputs() for stream in _streams.SOURCES[name]}
        return frozenset(needs - {"logprobs"})

    def advantages(
        self,
        rewards: Tensor,
        *,
        group_size: int | None = None,
        group_ids: Labels | None = None,
        response_mask: Tensor | None = None,
        values: Tensor | None = None,
        old_logprobs: Tensor | None = None,
        ref_logprobs: Tensor | None = None,
    ) -> Tensor:
        """Turn rewards into advantages, ``[B]`` or ``[B, T]``, with no gradient.

        ``rewards`` holds a score per response (``[B]``) or a reward per token (``[B, T]``).
        A response with a NaN reward is unscored: it stays out of all statistics and gets 0.
        A row of ``[B, T]`` rewards that is paid only at masked positions is refused.
        Call this on the whole batch, before cutting it into micro-batches.
        """
        asks = self._bound["advantage"][1]
        rewards = _checks.ranked("rewards", rewards, "[B]", "[B, T]")
        given = {"values": values} if "values" in asks else {}
        if isinstance(self.kl, InReward):
            given |= {"old_logprobs": old_logprobs, "ref_logprobs": ref_logprobs}
        per_token = given or rewards.ndim == 2 or "token_rewards" in asks or "mask" in asks
        if not per_token:  # only the scores matter, so each response may as well be one token
            response_mask = torch.ones_like(rewards)[:, None]
        live = live_tokens(response_mask)
        streams = {name: _checks.shaped(name, x, live.shape) for name, x in given.items()}
        dtype = working_dtype(rewards, *streams.values())
        scores, token_rewards = read_rewards(rewards, live, dtype)
        unscored = scores.isnan()
        live = live & ~unscored[:, None]
        # Advantages are constants of the update, whatever graph their inputs came with.
        streams = {name: masked(x.detach(), live, dtype) for name, x in streams.items()}

        penalty = torch.zeros_like(token_rewards)
        if isinstance(self.kl, InReward):
            x = streams["old_logprobs"] - streams["ref_logprobs"]
            k = self.kl.estimator(row_sum(x) if self.kl.per_response else x)
            k = to_last_token(k[:, 0], live) if self.kl.per_response else k
            penalty = masked(self.kl.beta * k, live, dtype)
        offered = {
            "scores": scores,
            "rewards": scores - penalty.sum(-1),
            "token_rewards": token_rewards - penalty,
            "mask": live.to(dtype),
            **streams,
        }
        if "group_ids" in asks:
            offered["group_ids"] = group_index(scores, group_size, group_ids)

        result = self._call("advantage", offered)
        rows = len(live)
        _checks.shaped("the advantage's result", result, [rows], [rows, 1], live.shape)
        # A NaN log-probability is a fault, and must not pass for an unscored response.
        broken = penalty.isnan().any(-1)
        if result.ndim == 1:
            return masked(result.masked_fill(broken, torch.nan), ~unscored, dtype)
        return masked(result.masked_fill(broken[:, None], torch.nan), live, dtype)

    def loss(
        self,
        logprobs: Tensor,
        *,
        advantages: Tensor,
        response_mask: Tensor,
        old_logprobs: Tensor | None = None,
        ref_logprobs: Tensor | None = None,
        rollout_logprobs: Tensor | None = None,
        entropies: Tensor | None = None,
        totals: Totals | None = None,
    ) -> Tensor:
        """The scalar to minimise. Only ``logprobs`` and ``entropies`` carry gradient.

        Streams are ``[B, T]``; ``advantages`` may also be ``[B]`` or ``[B, 1]``. A stream that
        the algorithm does not use is ignored. With ``totals`` from :func:`polgrad.batch_totals`,
        the losses of micro-batches add up to the loss of the whole batch.
        """
        given = {
            "logprobs": logprobs,
            "advantages": advantages,
            "response_mask": response_mask,
            "old_logprobs": old_logprobs,
            "ref_logprobs": ref_logprobs,
            "rollout_logprobs": rollout_logprobs,
            "entropies": entropies,
        }
        s = _streams.read(given, self._inputs())
        s["totals"] = totals = _denominators(s["mask"], totals)

        objective = self._objective(s)
        if self.entropy_coef:
            objective = objective + self.entropy_coef * s["entropies"]
        loss = -weighted_sum(self._call("aggregation", s), objective, s["mask"])
        if isinstance(self.kl, InLoss):
            weights = self.kl.beta * self._call("kl aggregation", s)
            loss = loss + weighted_sum(weights, self._penalty(self.kl, s), s["mask"])
        return loss * totals.processes + 0.0  # DDP will divide by that; adding 0 removes -0.0

    @with_gradients
    def weights(self, logprobs: Tensor, **streams: Any) -> Tensor:
        r"""The weight on each token's score, :math:`w = -\partial\,\text{loss}/\partial\ell`.

        It takes the arguments of :meth:`loss`. The update is :math:`\sum w\,\nabla\ell`.
        """
        logprobs = _checks.ranked("logprobs", logprobs, "[B, T]")
        at = logprobs.detach().to(working_dtype(logprobs))  # the caller's graph is not involved
        weights: Tensor = torch.func.grad(lambda x: -self.loss(x, **streams))(at)
        return weights.detach()

    def describe(self) -> str:
        """The parts with their constants, then a preset's sources and what they leave open."""
        parts = [f"  {name:<13}{label}" for name, label in self._labels().items()]
        notes = [textwrap.fill(note, 88, subsequent_indent="    ") for note in self.notes]
        return "\n".join([self.name, *parts, *([""] if notes else []), *notes])

    def __repr__(self) -> str:
        parts = ", ".join(f"{name}={label}" for name, label in self._labels().items())
        return f"Algorithm(name={self.name!r}, {parts})"

    def _objective(self, s: dict[str, Tensor]) -> Tensor:
        """The surrogate of each token, times its rollout correction."""
        if "log_ratio" in self._bound["surrogate"][1]:
            s = {**s, "log_ratio": self._call("ratio", s)}
        if self.correction is None:
            return self._call("surrogate", s)
        weight = self._call("correction", s)
        # Silence a token that is corrected away, before its ratio can overflow.
        kept = weight
        if "mask" in self._bound["surrogate"][1]:  # it mixes a row's tokens: drop whole rows only
            kept = row_sum(masked(weight.abs(), s["mask"]))
        s = {**s, "log_ratio": mute(s["log_ratio"], kept)}
        return times(weight, self._call("surrogate", s))

    def _penalty(self, kl: InLoss, s: dict[str, Tensor]) -> Tensor:
        x = s["ref_log_ratio"]
        k = kl.estimator(row_sum(x) if kl.per_response else x)
        return k if kl.ratio is None else k * self._call("kl ratio", s).exp()

    def _call(self, kind: str, offered: dict[str, Any]) -> Tensor:
        result = _parts.call(*self._bound[kind], offered)
        if kind == "advantage":
            return result
        rows, width = offered["mask"].shape
        return _checks.shaped(f"the {kind}'s result", result, [rows, width], [rows, 1], [])

    def _inputs(self) -> list[str]:
        """The per-token inputs that the loss needs."""
        asks, corrected = self._bound["surrogate"][1], self.correction is not None
        used = {
            "logprobs": "logprobs" in asks or "log_ratio" not in asks,
            "log_ratio": "log_ratio" in asks or corrected or "kl ratio" in self._bound,
            "ref_log_ratio": isinstance(self.kl, InLoss),
            "rollout_log_ratio": corrected,
            "entropies": self.entropy_coef != 0,
        }
        return [name for name, needed in used.items() if needed]

    def _labels(self) -> dict[str, str]:
        names = ["advantage", "ratio", "surrogate", "aggregation", "correction", "kl"]
        if "log_ratio" not in self._bound["surrogate"][1]:
            names.remove("ratio")
        parts = {name: getattr(self, name) for name in [*names, "entropy_coef"]}
        return {name: _parts.label(part) for name, part in parts.items() if part not in (None, 0)}


def require_algorithm(value: object, name: str = "algo") -> None:
    """Refuse anything else, such as a preset's name."""
    if not isinstance(value, Algorithm):
        advice = "pass an Algorithm, such as polgrad.algorithm('grpo')"
        raise TypeError(f"{name} got {value!r}; {advice}")
