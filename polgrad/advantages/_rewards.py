"""What happens to rewards before an advantage is taken: placing, shaping and filtering."""

import torch
from torch import Tensor

from polgrad import _checks
from polgrad._tensors import floating, live_tokens, masked, row_sum
from polgrad.advantages._groups import Groups, Labels
from polgrad.advantages._layouts import refuse_lost_rewards


def place_outcome(scores: Tensor, response_mask: Tensor) -> Tensor:
    """Put each response's score on its last live token, ``[B] -> [B, T]``."""
    live = live_tokens(response_mask)
    return to_last_token(floating(_checks.shaped("scores", scores, [len(live)]).detach()), live)


def overlong_penalty(
    response_mask: Tensor, *, max_length: int, buffer: int, factor: float = 1.0
) -> Tensor:
    """DAPO's length shaping, to add to the scores, ``[B, T] -> [B]`` (2503.14476).

    It is 0 up to ``max_length - buffer`` tokens, falls linearly to ``-factor`` at
    ``max_length``, and stays there.
    """
    _checks.number("max_length", max_length, above=0)
    _checks.number("buffer", buffer, above=0, at_most=max_length)
    _checks.number("factor", factor, at_least=0)
    length = live_tokens(response_mask).sum(-1).to(floating(response_mask).dtype)
    return factor * ((max_length - buffer - length) / buffer).clamp(-1, 0)


def informative_groups(
    scores: Tensor, *, group_size: int | None = None, group_ids: Labels | None = None
) -> Tensor:
    """DAPO's dynamic sampling: True for the rows of groups whose scores differ, ``[B] -> [B]``.

    Pass the scores before any shaping. A length penalty breaks a tie without saying which
    answer is right (2503.14476).
    """
    groups = Groups(_checks.ranked("scores", scores, "[B]"), group_size, group_ids)
    return groups.rows(groups.spread() > 0)


def to_last_token(scores: Tensor, live: Tensor) -> Tensor:
    last = live & (live.cumsum(-1) == row_sum(live))
    return torch.where(last, scores[:, None], 0.0)


def read_rewards(rewards: Tensor, live: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Rewards ``[B]`` or ``[B, T]`` in both forms: a total per response, and a reward per token.

    An unscored response has a total of NaN and token rewards of 0.
    """
    # A reward is data: no gradient flows back into a reward model.
    rewards = _checks.shaped("rewards", rewards, [len(live)], live.shape).detach().to(dtype)
    if rewards.ndim == 1:
        totals, per_token = rewards, to_last_token(rewards, live)
    else:  # with no live token there is no reward, which differs from a reward of 0
        per_token = masked(rewards, live, dtype)
        totals = torch.where(live.any(-1), per_token.sum(-1), torch.nan)
        refuse_lost_rewards(rewards, live, totals)
    return totals, masked(per_token, ~totals.isnan()[:, None], dtype)
