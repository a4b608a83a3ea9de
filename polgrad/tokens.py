"""From a language model's logits and token ids to the ``[B, T]`` tensors that a loss takes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from polgrad import _checks
from polgrad._softmax import ChunkedSoftmax
from polgrad._tensors import seen

__all__ = ["logprobs", "logprobs_and_entropies", "response_mask"]


def logprobs(logits: Tensor, input_ids: Tensor, *, temperature: float = 1.0) -> Tensor:
    """The log-probability of each token after the first, ``[B, T, V], [B, T] -> [B, T - 1]``.

    Pass the model's output and its input, unshifted. Entry ``t`` scores ``input_ids[:, t + 1]``
    under ``softmax(logits[:, t] / temperature)``, so a response of ``n`` tokens is ``[:, -n:]``.
    Use the temperature that drew the samples.

    The softmax is taken in chunks, and again in the backward pass. Beyond the logits and their
    gradient, this needs under a quarter of the logits' memory (once they exceed 4 MB and 64
    positions). Half precision is computed and returned in float32. There is no second or
    forward-mode derivative. It reads the ids to check them, so ``torch.compile`` needs a graph
    break here.
    """
    return _read(logits, input_ids, temperature, False)[0]


def logprobs_and_entropies(
    logits: Tensor, input_ids: Tensor, *, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    """:func:`logprobs`, and the entropy of the distribution that each token was drawn from.

    Both are ``[B, T - 1]``, and both carry gradient.
    """
    return _read(logits, input_ids, temperature, True)


def response_mask(
    response_ids: Tensor, eos_token_id: int | Sequence[int], *, pad_token_id: int | None = None
) -> Tensor:
    """True up to and including each response's first end token, ``[B, T] -> [B, T]``.

    Ending is an action, so that token counts even if the padding has the same id. Pass the
    responses without their prompts. ``pad_token_id`` also masks the padding on the left, and that
    after a response that stopped with no end token, at a stop string for instance. Where the
    padding is an end token too, a row that holds nothing else is a response that ended at once.
    """
    ids = _token_ids("response_ids", response_ids)
    ends = list(eos_token_id) if isinstance(eos_token_id, (list, tuple)) else [eos_token_id]
    for end in ends or [eos_token_id]:
        _checks.count("eos_token_id", end, at_least=0)
    is_end = torch.isin(ids, ids.new_tensor(ends))
    if pad_token_id is None:
        return _until_first(is_end)
    _checks.count("pad_token_id", pad_token_id, at_least=0)
    text = ids != pad_token_id
    left = (text.cumsum(-1) == 0) & text.any(-1, keepdim=True)
    live = ~left & _until_first(is_end & ~left)
    if pad_token_id not in ends:
        return live & (text.flip(-1).cumsum(-1).flip(-1) > 0)
    if seen(left.any() & (text & ~live).any()):
        raise ValueError(
            f"response_ids has a row that starts with {pad_token_id}, which is both the padding "
            "and an end token, and has text after an end token, so that row may be padded on the "
            "left or may have ended at once. If sampling went on after the end, leave out "
            "pad_token_id; otherwise pad with an id that is no end token"
        )
    return live


def _until_first(flags: Tensor) -> Tensor:
    """True where no flag comes earlier in the row."""
    return flags.cumsum(-1) == flags


def _read(logits: Tensor, ids: Tensor, temperature: float, entropy: bool) -> tuple[Tensor, Tensor]:
    _checks.number("temperature", temperature, above=0)
    rows, width, _ = _checks.ranked("logits", logits, "[B, T, V]").shape
    ids = _token_ids("input_ids", _checks.shaped("input_ids", ids, [rows, width]))
    if width < 2:
        raise ValueError(f"input_ids got {width} tokens a row; pass at least 2")
    args = logits, ids[:, 1:].long(), temperature, entropy
    result: tuple[Tensor, Tensor]
    result = ChunkedSoftmax.apply(*args)  # type: ignore[no-untyped-call]
    return result


def _token_ids(name: str, value: object) -> Tensor:
    ids = _checks.ranked(name, value, "[B, T]")
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise TypeError(f"{name} got dtype {ids.dtype}; pass integer token ids")
    return ids
