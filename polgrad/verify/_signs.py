"""Which signs a quantity can have, given those of others.

Every doubt goes the same way: a case is left out only when it is shown to be empty, or to be a
mere edge. A case kept in vain may spoil the proof of a true claim, and cannot prove a false one.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import sympy as sp

Case = dict[sp.Expr, int]
"""The sign of each quantity that has been decided: 1, -1 or 0."""

_MOST_BOUNDS = 200


def split(
    factors: Sequence[tuple[sp.Expr, int]], case: Case, *, edges: bool
) -> Iterator[tuple[Case, int]]:
    """Each way to extend ``case`` so that it decides the sign of a product, with that sign.

    ``factors`` holds real bases with their powers. Where one is 0 only on the edge between two
    cases, that edge is left out unless ``edges`` is set. So is a denominator's 0.
    """
    sign = 1
    for base, power in factors:
        if base.is_extended_positive or base.is_extended_negative or base.is_zero:
            sign *= int(sp.sign(base)) ** abs(power)
        elif base in case:
            sign *= case[base] ** abs(power)
        else:
            nonzero = power < 0 or (not edges and _rarely_zero(base))
            for choice in (1, -1) if nonzero else (1, -1, 0):
                if not _empty(narrower := {**case, base: choice}):
                    yield from split(factors, narrower, edges=edges)
            return
    yield case, sign


@functools.lru_cache(1024)
def _rarely_zero(x: sp.Expr, depth: int = 4) -> bool:
    """Whether the zeros of ``x`` take up no volume, whatever values the integers in it have.

    That is so if a derivative is rarely zero: where ``x`` stays at 0, its derivatives do too.
    """
    if x.is_zero is False or isinstance(x, sp.exp):
        return True
    if x.is_Mul or x.is_Pow:
        return all(_rarely_zero(arg, depth) for arg in (x.args if x.is_Mul else [x.base]))
    variables = sorted((v for v in x.free_symbols if not v.is_algebraic), key=sp.default_sort_key)
    return depth > 0 and any(_rarely_zero(sp.factor(x.diff(v)), depth - 1) for v in variables)


def _empty(case: Case) -> bool:
    """Whether the signs contradict each other, by eliminating one term after another.

    This is Fourier-Motzkin elimination, with each distinct term as an unknown of its own.
    """
    case = case | {y: sign for x, sign in case.items() if (y := _in_logs(x)) is not None}
    bounds = set()  # (x, True) says that x > 0, and (x, False) that x >= 0
    terms = {t for x in case for t in x.as_coefficients_dict() if not t.is_number}
    known = {t: sign for t in terms if (sign := _sign(t, case))}
    for x, sign in [*case.items(), *known.items()]:
        if sign == 0 and x.is_zero is False:
            return True
        if sign == 0:
            bounds |= {(x, False), (-x, False)}
        else:
            bounds.add((sign * x - 1, False) if x.is_integer else (sign * x, True))
    bounds |= {(x, False) for t in terms - known.keys() for x in (t, -t) if x.is_nonnegative}

    for term in [*sorted(terms, key=sp.default_sort_key), None]:
        if any(x.is_nonpositive if strict else x.is_negative for x, strict in bounds):
            return True
        if len(bounds) > _MOST_BOUNDS:
            break
        slopes = {bound: bound[0].as_coefficients_dict().get(term, 0) for bound in bounds}
        bounds = {bound for bound, slope in slopes.items() if not slope} | {
            (x / up - y / down, strict or other)
            for ((x, strict), up), ((y, other), down) in itertools.permutations(slopes.items(), 2)
            if up > 0 > down
        }
    return False


def _sign(term: sp.Expr, case: Case) -> int:
    """The sign of a product, from those of its factors, or 0 if that does not decide it."""
    factors = sp.Mul.make_args(term)
    return math.prod(
        1 if f.is_positive else -1 if f.is_negative else case.get(f, 0) for f in factors
    )


@functools.lru_cache(1024)
def _in_logs(x: sp.Expr) -> sp.Expr | None:
    """For ``a - b`` with both positive, ``log(a) - log(b)``, which has the same sign."""
    for a, b in itertools.permutations(x.args, 2) if x.is_Add and len(x.args) == 2 else ():
        if a.is_positive and b.is_negative:
            return sp.expand(sp.log(a) - sp.log(-b))
    return None
