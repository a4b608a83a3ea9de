"""Series that repeat a value, because it is logged more often than it is measured."""

import math

import numpy as np
from scipy import ndimage

from polgrad.diagnostics._change import SHORTEST_DIP
from polgrad.diagnostics._common import Array

SHORTEST_LEVEL = 5  # a value that is gone sooner is a spike
_ROUNDING = 1e-5  # one mean, computed twice in float32, can differ by this share
_LONGEST_HOLD = 50
_PLATEAU = 28  # the mean length from which a few runs are taken for levels, and not for readings
_ASSUMED_NOISE = 0.07  # of the level


def runs(x: Array) -> tuple[Array, Array]:
    """Where each run of equal values starts, and its length."""
    # In a very long series, a steady drift moves by less at each step than rounding can.
    moved = np.abs(np.diff(x)) > np.minimum(_ROUNDING * np.abs(x[1:]), np.ptp(x) / len(x) / 10)
    bounds = np.flatnonzero(np.concatenate([[True], moved, [True]]))
    return bounds[:-1], bounds[1:] - bounds[:-1]


def readings(x: Array) -> Array:
    """The indices that count as measurements: as a rule, the first of each run.

    A run far longer than the series' usual hold counts several times, if it is also too long
    for a stalled logger or lies at the series' extreme, as an entropy stuck at 0 does.
    """
    starts, lengths = runs(x)
    if len(starts) == len(x):
        return starts
    usual = np.sort(lengths)[int(0.95 * (len(lengths) - 1))]
    settled = (lengths > _LONGEST_HOLD) | (x[starts] == x.min()) | (x[starts] == x.max())
    stride = np.where(settled, 2 * usual - 1, lengths)
    age = np.arange(len(x)) - starts.repeat(lengths)
    return np.flatnonzero(age % stride.repeat(lengths) == 0)


def chance_by_size(x: Array, *, once: bool) -> float:
    """The p-value of a held series' move, if each reading errs by a fixed share of the level.

    A few readings cannot measure their own noise. The share is a heuristic, so it is used only
    for shapes that noise seldom makes.
    """
    if len(runs(x)[0]) > 0.6 * len(x):
        return 1.0
    mended = ndimage.median_filter(x, SHORTEST_LEVEL)  # a spike cuts a hold in two
    x = mended if (mended == x).mean() >= 0.8 else x
    starts, lengths = runs(x)
    calm = x[(lengths >= SHORTEST_LEVEL).repeat(lengths)]
    plateaus = _plateaus(calm, once) if len(calm) >= 0.9 * len(x) else 1.0
    return min(plateaus, _fall(x))


def _plateaus(x: Array, once: bool) -> float:
    """For plateaus that all step one way, or that leave a level and return."""
    starts, lengths = runs(x)
    levels, moves = x[starts], np.diff(x[starts])
    long = len(x) >= _PLATEAU * len(levels)
    # Short plateaus count if they fall too often and too far for luck. So does a single drop, but
    # only in a single look, since half of all held runs begin with one.
    enough = len(levels) >= (4 if len(x) >= 3 * _PLATEAU else 5) and 0 <= 2 * levels[-1] <= x[0]
    single = once and len(moves) == 1 and len(x) >= _PLATEAU
    noise = _ASSUMED_NOISE * np.abs(levels).max()
    if ((moves < 0).all() and (long or enough or single)) or ((moves > 0).all() and long):
        # A plateau that outlasts any hold is itself evidence that there is little noise.
        return _beyond(np.ptp(levels), noise * min(1, _LONGEST_HOLD / lengths.max()) ** 2)
    if long and len(levels) == 3 and lengths[1] >= SHORTEST_DIP:
        return _beyond(np.ptp(levels), noise)
    return 1.0


def _fall(x: Array) -> float:
    """For a fall that two readings confirm at each end, and that dwarfs the other moves."""
    levels = x[readings(x)]
    if len(levels) < (4 if len(x) >= 3 * _PLATEAU else 6):
        return 1.0
    high, low = levels[:2].min(), max(levels[-2:].max(), x[-SHORTEST_LEVEL:].max())
    noise, moves = _ASSUMED_NOISE * high, np.diff(levels)
    k = int(moves.argmin())
    gap = levels[: k + 1].min() - levels[k + 1 :].max()
    sudden = gap >= 3.5 * _typical(np.delete(moves, k))
    # A gradual fall can only be judged by its rises, and must go further than a memory drifts.
    rise = max(_typical(moves[moves > 0]), noise if len(levels) < 12 else 0)
    steady = len(levels) >= 6 and high - low >= 7 * rise
    return _beyond(high - low, noise) if (sudden or steady) and low >= -noise else 1.0


def _typical(moves: Array) -> float:
    return math.sqrt(moves @ moves / max(len(moves), 1))


def _beyond(move: float, noise: float) -> float:
    """The chance that two normal readings with this deviation differ by more than ``move``."""
    return math.erfc(move / noise / 2) if move > 0 and noise > 0 else 1.0
