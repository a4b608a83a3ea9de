"""Sums and products of symbolic length, put in a form in which a proof can compare them."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import sympy as sp

_MOST_TERMS, _FEW_TERMS = 100, 4  # to write out
_CASES = (sp.Rel, sp.Min, sp.Max, sp.Abs)


def tidy(x: sp.Expr, *, reluctantly: bool = True) -> sp.Expr:
    """Write out each short sum or product, and give the others indices that occur nowhere else.

    Where terms have cases it does so ``reluctantly``, since each term multiplies the cases.
    """
    has_cases = any(s.has(*_CASES) for s in x.atoms(sp.Sum, sp.Product))
    most = _FEW_TERMS if reluctantly and has_cases else _MOST_TERMS

    def one(s: sp.Expr) -> sp.Expr:
        if is_short(s, most):
            done = s.doit(deep=False)
            return done if done == s else tidy(done)
        body = s.function
        for index, low, high in s.limits:
            taken = {k.name for k in sp.Tuple(body, low, high).atoms(sp.Dummy) - {index}}
            name = next(f"k{n}" for n in itertools.count() if f"k{n}" not in taken)
            k = _index(name, bool(low.is_positive and high.is_nonnegative))
            body = body.subs(index, k)
            if isinstance(s, sp.Sum) and (high - low).is_finite is not False:
                body = _sum(body, k, low, high)
            else:
                body = s.func(body, (k, low, high))
        return body

    return x.replace(lambda s: isinstance(s, sp.Sum | sp.Product), one)


def is_short(s: sp.Basic, most: int = _MOST_TERMS) -> bool:
    """Whether ``s`` is a sum or product with a known number of terms, at most ``most``."""
    if not isinstance(s, sp.Sum | sp.Product):
        return False
    terms = sp.Mul(*(high - low + 1 for _, low, high in s.limits))
    return bool(terms.is_Integer and abs(terms) <= most)


def hide(x: sp.Expr, holding: tuple[Any, ...] = ()) -> tuple[sp.Expr, dict[sp.Dummy, sp.Expr]]:
    """``x`` with a symbol for each outermost sum or product, and what the symbols stand for.

    Given ``holding``, it hides only those that hold one of these kinds of expression.
    """
    sums = [s for s in x.atoms(sp.Sum, sp.Product) if not holding or s.has(*holding)]
    names = {s: sp.Dummy() for s in sorted(sums, key=sp.default_sort_key)}
    x = x.xreplace(names)
    return x, {name: s for s, name in names.items() if x.has(name)}


def opened(sums: Iterable[sp.Expr]) -> list[tuple[Any, sp.Expr]]:
    """Each sum's span and its term, in new indices that the sums share."""
    fresh = functools.cache(lambda _, **assumed: sp.Dummy("k", **assumed))
    result = []
    for s in sums:
        indices = {k: fresh(n, **k.assumptions0) for n, k in enumerate(s.variables)}
        result.append(((s.func, sp.Tuple(*s.limits).subs(indices)), s.function.subs(indices)))
    return result


def _sum(body: sp.Expr, k: sp.Dummy, low: sp.Expr, high: sp.Expr) -> sp.Expr:
    """The sum, with what does not depend on ``k`` taken out of it."""
    has_cases = any(c.has(k) for c in body.atoms(*_CASES))
    total = sp.S.Zero
    for term in [sp.factor_terms(body)] if has_cases else sp.Add.make_args(sp.expand(body)):
        scale, rest = term.as_independent(k, as_Add=False)
        total += scale * (sp.Sum(rest, (k, low, high)) if rest.has(k) else high - low + 1)
    return total


@functools.cache
def _index(name: str, positive: bool) -> sp.Dummy:
    return sp.Dummy(name, integer=True, positive=positive or None)
