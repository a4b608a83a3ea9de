"""The chance that noise with a memory moves as much as a series did."""

import functools
import math

import numpy as np
from scipy import signal, special

from polgrad.diagnostics._common import Array

SHORTEST_DIP = 15  # an excursion that is over sooner is a burst of noise
_MAX_MEMORY = 0.95  # noise with a longer memory than this is a trend, for our purposes
_DECAYS = (0.0, 0.3, 0.55, 0.75)
_FEWEST, _MOST_TIMES = 10, 1000
# Fitting a memory from few steps inflates the statistic. These two were set by simulation.
_INFLATION, _MAX_INFLATION = 8.0, 0.7
_TINY = 1e-12
_ALIKE = 2.0  # the ratio of two variances up to which they are pooled


def chance(x: Array, edge: int, dip: tuple[int, int] | None, width: int = 1) -> float:
    """The p-value of the best step or ramp, or of ``dip``, in the ranks or in the values.

    A step leaves at least ``edge`` values on each side, and a ramp moves at least as many.
    Each value is the mean of ``width`` steps.
    """
    n = len(x)
    if n < max(_FEWEST, 2 * edge):
        return 1.0
    most = min(_MAX_MEMORY, 1 / (1 + width / 25))  # means of blocks remember less than steps do
    decays = np.array([decay for decay in _DECAYS if decay < most])
    # Far below its decay, a memory means a zigzag, whose sums vary less than any noise's should.
    limits = (decays[:, None] - 0.25).clip(0), most
    y = np.array([_normal_scores(x), x - x.mean()])
    y /= np.sqrt(np.square(y).sum(-1, keepdims=True))
    # Each direction of time takes one shape for noise dying away: a decay, or a late plunge.
    y = np.stack([y, y[:, ::-1]], 1)
    # Jitter on top of a slow drift hides the drift's memory, and the right smoothing removes it.
    y = np.stack([_smoothed(y, decay) for decay in decays], 2)
    # The axes are now: ranks or values, forwards or backwards, smoothing, and time.
    now, before = (z - z.sum(-1, keepdims=True) / (n - 1) for z in (y[..., 1:], y[..., :-1]))
    pairs = (now, now), (now, before), (before, before)
    aa, ab, bb = (np.einsum("...t,...t", u, v)[..., None] for u, v in pairs)
    null = _fit(aa, ab, bb, limits)[0].min((-2, -1))

    changes = _Changes(n, edge, dip) if dip else _steps_and_ramps(n, edge)
    a, b = changes.project(now), changes.project(before)
    squares, phi = _fit(aa - a * a, ab - a * b, bb - b * b, limits)
    priced = squares * changes.price ** (2 / n)

    p = 1.0
    for form, way in np.ndindex(2, 2):
        i, j = divmod(int(priced[form, way].argmin()), len(changes.price))
        best, memory = squares[form, way, i, j], phi[form, way, i, j]
        gain, price = max(null[form, way] - best, 0.0), changes.price[j]
        inflation = 1 + min(_INFLATION * (1 + memory) / (1 - memory) / n, _MAX_INFLATION)
        found = price * (1 + gain / best) ** (-(n - 5) / inflation / 2)
        if found >= p:  # the two guards can only raise it
            continue
        shape, moved = changes.shape(j, way)
        if form or min(moved.sum(), (~moved).sum()) * width < 2 * SHORTEST_DIP:
            errors = now[form, way, i] - memory * before[form, way, i]
            found = max(found, price * _by_side(errors, shape, moved, gain))
        if form:  # no one jump is large among ranks
            found = max(found, _without_the_jump(now[form, way, 0], before[form, way, 0], shape))
        p = min(p, float(found))
    return p


def _by_side(errors: Array, shape: Array, moved: Array, gain: float) -> float:
    """The chance of ``gain``, judged by the errors on the less favourable side of the change.

    Skewed noise is wildest where it is furthest out, and a burst does not stay put. Ranks are
    never skewed, so they need this only for a side that a burst could fill.
    """
    errors = errors - shape * (errors @ shape) / (shape @ shape)
    sides = errors[moved], errors[~moved]
    calmer, wilder = sorted(e @ e / max(len(e), 1) for e in sides)
    if wilder <= _ALIKE * calmer:  # then the errors of both sides together are the better judge
        return 0.0
    return max(float((1 + gain / max(e @ e, _TINY)) ** (-len(e) / 2)) for e in sides)


def _without_the_jump(now: Array, before: Array, shape: Array) -> float:
    """The chance of the fit to ``shape``, leaving out the largest jump.

    One huge shock that dies away slowly begins just as a step does.
    """
    rows = np.delete([now, before, shape], np.abs(now - before).argmax(), 1)
    rows -= rows.mean(1, keepdims=True)
    plain = rows @ rows.T
    changed = plain - np.outer(plain[2], plain[2]) / plain[2, 2]
    null, best = (_fit(s[0, 0], s[0, 1], s[1, 1], (0, _MAX_MEMORY))[0] for s in (plain, changed))
    return float((best / null) ** (len(now) / 2))


class _Changes:
    """The changes on offer to the ``n - 1`` predictions: each step, each ramp, and then the dip."""

    def __init__(self, n: int, edge: int, dip: tuple[int, int] | None) -> None:
        # A step or a ramp is named by how many of the last values it moves.
        self._steps, self._ramps = np.arange(edge, n - edge + 1), np.arange(edge, n)
        if n > _MOST_TIMES:  # neighbouring times are then all but the same hypothesis
            half = np.geomspace(edge, n / 2, _MOST_TIMES // 2).round().astype(int)
            self._steps = self._ramps = np.union1d(half, n - half)
        k, s, m = 1.0 * self._steps, 1.0 * self._ramps, n - 1
        norms = [k * (m - k) / m, s * (s + 1) * ((2 * s + 1) / 6 - s * (s + 1) / (4 * m))]
        path = np.arccos(np.sqrt(k[:-1] * (n - k[1:]) / (k[1:] * (n - k[:-1])))).sum()
        self.price = np.full(len(k) + len(s), 3 + path / math.pi)  # 2 for the ramps
        self._dips = np.zeros((2, 0, m), bool)
        if dip is not None:
            inside = (dip[0] <= np.arange(n)) & (np.arange(n) < dip[1])
            self._dips = np.stack([inside[None, 1:], inside[None, -2::-1]])
            norms.append(np.array([inside.sum() * (m - inside.sum()) / m]))
            self.price = np.append(self.price, n * n / 2)  # one try for each pair of ends
        self._norms = np.sqrt(np.concatenate(norms))

    def project(self, x: Array) -> Array:
        """Centred series projected on each change, scaled to unit length."""
        sums = x[..., ::-1].cumsum(-1)
        parts = [sums[..., self._steps - 1], sums.cumsum(-1)[..., self._ramps - 1]]
        projected: Array = np.concatenate([*parts, x @ self._dips.swapaxes(1, 2)], -1) / self._norms
        return projected

    def shape(self, j: int, way: int) -> tuple[Array, Array]:
        """Change ``j``, centred, and the predictions that it moves most."""
        left = np.arange(self._dips.shape[-1], 0, -1)
        if j < len(self._steps):
            shape = inside = left <= self._steps[j]
        elif (j := j - len(self._steps)) < len(self._ramps):
            shape = np.maximum(self._ramps[j] + 1 - left, 0)
            inside = left <= min(self._ramps[j], len(left) // 2)
        else:
            shape = inside = self._dips[way, 0]
        return shape - shape.sum() / len(shape), inside


@functools.lru_cache(maxsize=32)
def _steps_and_ramps(n: int, edge: int) -> _Changes:
    """A monitor's window has the same length at every look."""
    return _Changes(n, edge, None)


def _normal_scores(x: Array) -> Array:
    """The normal quantile of each value's rank. Ties share their middle rank."""
    ordered = np.sort(x)
    middle = (ordered.searchsorted(x, "left") + ordered.searchsorted(x, "right")) / 2
    scores: Array = special.ndtri(middle / len(x))
    return scores


def _smoothed(x: Array, decay: float) -> Array:
    """The exponential moving sum of ``x``, started from the mean of its first few values."""
    if not decay:
        return x
    few = round(1 / (1 - decay))
    start = x[..., :few].sum(-1, keepdims=True) * (decay / (1 - decay) / few)
    smooth: Array = signal.lfilter([1], [1, -decay], x, zi=start)[0]
    return smooth


def _fit(
    aa: Array, ab: Array, bb: Array, limits: tuple[Array | float, float]
) -> tuple[Array, Array]:
    """The squared errors and the memory of a regression, from its sums of products."""
    phi = (ab / np.maximum(bb, _TINY)).clip(*limits)
    return np.maximum(aa - phi * (2 * ab - phi * bb), _TINY), phi
