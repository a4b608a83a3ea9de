"""Seeded identities over cases, stop-gradients, sums and absolute values, true and false.

Each rule writes one thing in two ways. A false claim is a true one in which one rule made one
slip, and counts as false once plain arithmetic has found a point where its sides differ.
"""

import random

import pytest
import sympy as sp

from polgrad import verify
from polgrad.verify._proving import Unproved, prove

x, y, t = sp.symbols("x y t", real=True)
r = sp.Symbol("r", positive=True)
i, G = sp.symbols("i G", integer=True, positive=True)
a = sp.IndexedBase("a", real=True)
SLIPS = ("sign", "constant", "case", "bound")


def when(condition, then, otherwise):
    return sp.Piecewise((then, condition), (otherwise, True))


def pair(rng, depth, slip=None, leaves=(x, y, r, G)):
    """Two ways to write one expression, unless the second has a ``slip``."""
    if depth == 0:
        leaf = rng.choice([-2, -1, 1, 3]) * rng.choice(leaves) + rng.randint(-1, 1)
        return leaf, leaf
    deeper = slip if depth > 1 and rng.random() < 0.5 else None
    slip = None if deeper else slip
    sign, scale = -1 if slip == "sign" else 1, sp.Rational(101, 100) if slip == "constant" else 1
    shift, order = int(slip == "bound"), -1 if slip == "case" else 1
    k = rng.randint(1, 3)

    rule = rng.choice(["abs", "min", "clip", "count", "held", "slope", "sum", "square"])
    summing = rule in ("sum", "square") and a[i] not in leaves
    u, U = pair(rng, depth - 1, deeper, (a[i], a[i], x) if summing else leaves)
    v, V = pair(rng, 0, None, leaves)
    if summing:
        power = 2 if rule == "square" else 1
        total = sp.Sum(U if order > 0 else abs(U), (i, 1, G + shift))
        left, right = sp.Sum(k * u, (i, 1, G)) ** power, (k * total) ** power
    elif rule == "min":
        left, right = sp.Min(u, v), (U + V - order * abs(U - V + shift)) / 2
    elif rule == "clip":
        low, high = (-k, k + shift)[::order]
        left, right = sp.Min(sp.Max(u, -k), k), sp.Max(sp.Min(U, high), low)
    elif rule == "count":
        left, right = when(k < G, u, v), when(k + 1 - shift <= G, *(U, V)[::order])
    elif rule == "held":
        ratio = sp.exp(t - verify.sg(t))
        surrogate = sp.Min(ratio, k + 1) * verify.sg(t) * v
        left, right = verify.derivative(surrogate, t) + u, order * (t + shift) * V + U
    elif rule == "slope":
        left = verify.derivative(sp.Min(t, k) * v, t) + u
        right = when(t < k + shift, *(V, 0)[::order]) + U
    else:
        left, right = abs(u), sp.Max(order * U - shift, -U)
    return left, sign * scale * right


def differ(left, right):
    rng = random.Random(0)
    for size in range(1, 5):
        gap = (left - right).subs(G, size).doit()
        symbols = [x, y, t, r, *(a[k] for k in range(1, size + 2))]
        at = sp.lambdify(symbols, gap, "math", dummify=True)
        for _ in range(200):
            point = [rng.uniform(0 if s is r else -5, 5) for s in symbols]
            if abs(at(*point)) > 1e-6:
                return True
    return False


@pytest.mark.parametrize("seed", range(40))
def test_a_true_identity_is_proved(seed):
    verify.assert_equal(*pair(random.Random(seed), 1 + seed % 2))


@pytest.mark.parametrize("slip", SLIPS)
def test_no_false_identity_passes(slip):
    claims = [pair(random.Random(seed), 1 + seed % 2, slip) for seed in range(40)]
    false = [claim for claim in claims if differ(*claim)]
    assert len(false) >= 30
    for left, right in false:
        with pytest.raises(AssertionError):
            verify.assert_equal(left, right)
        with pytest.raises(Unproved):  # even without the search for a counterexample
            prove(left, right)
