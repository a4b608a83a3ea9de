import pytest
import sympy as sp

from polgrad import verify
from polgrad.verify import sg
from polgrad.verify._proving import Unproved, prove

x, y = sp.symbols("x y", real=True)
i, G = sp.symbols("i G", integer=True, positive=True)
n, z = sp.Symbol("n", integer=True), sp.Symbol("z")
a, f = sp.IndexedBase("a", real=True), sp.Function("f", real=True)
d = x - sg(x)


def over(term):
    return sp.Sum(term, (i, 1, G))


def when(condition, then, otherwise):
    return sp.Piecewise((then, condition), (otherwise, True))


def test_sg_has_a_value_and_no_slope():
    assert verify.derivative(sg(sp.exp(x)) * x, x) == sp.exp(x)
    assert verify.drop_sg(sg(x) ** 2) == x**2 and sg(2) == 2


def test_equality_is_shown_by_cases():
    verify.assert_equal(sp.Max(x, 0) - sp.Min(x, 0), sp.Abs(x))
    shown = verify.assert_equal(sp.sin(x) ** 2, 1 - sp.cos(x) ** 2, name="a", shown="b")
    assert "a = b" in str(shown)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (x, x + sp.Rational(1, 10**30)),
        (sp.sqrt(x**2), x),
        (sp.Min(x, 1), sp.Min(x, 2)),
        (sg(x), x),
        (sp.nan, sp.nan),
        (sp.Matrix([x, 1]), sp.Matrix([x, 2])),
        (sp.Matrix([x, x]), x),
    ],
)
def test_unequal_expressions_raise(left, right):
    with pytest.raises(AssertionError):
        verify.assert_equal(left, right)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (sp.Min(sp.exp(d) * y, y), 7 * y),
        (abs(d), 99),
        (sp.Min(sp.exp(d) * y, sp.Min(sp.exp(d), 2) * y), y),  # the same value, another gradient
        (over(abs(a[i])) ** 2, over(a[i]) ** 2),
        (over(sp.Max(a[i], 0)), sp.Max(over(a[i]), 0)),
        (over(abs(a[i])) * abs(a[i]), over(a[i]) * a[i]),  # one index is bound, and one is free
        (sp.Product(abs(a[i]), (i, 1, G)) ** 3, sp.Product(a[i], (i, 1, G)) ** 3),
        (sp.Integral(abs(x), (x, -1, y)) ** 2, sp.Integral(x, (x, -1, y)) ** 2),
        (when(sp.Eq(G, 1), 0, 1), 1),
        (when(G > 70, 0, 1), when(G >= 70, 0, 1)),
        (when(sp.Eq(x, 1), 0, 1), 1),
        (when(n * x > 0, 1, -1), when(n * x >= 0, 1, -1)),
        (when(sp.Max(x, 0) > 0, 1, 0) + when(sp.Max(x, 0) < 0, 1, 0), 1),  # an edge with a width
        (when(sp.floor(x / 99) > 1, 1, 0), when(sp.floor(x / 99) >= 1, 1, 0)),
        (when(f(x) > 0, 1, 0), when(f(x) >= 0, 1, 0)),
        (when(a[i] > a[G], 1, 0), when(a[i] >= a[G], 1, 0)),
        (when(sp.sin(x) ** 2 + sp.cos(x) ** 2 >= 1, x, y), y),
        (sp.sign(n) ** 2, 1),
        (sp.Piecewise((1, x < 99)), 1),
        (abs(z) ** 2, z**2),
        (abs(z**2), z**2),
        (abs(sp.sqrt(x + 99)) ** 2, x + 99),
        (sp.Min(x, 1e8), x),
        (abs(d) + 5 * sg(x), 5 * x),
        (sp.Min(sp.exp(d) * y, y), sp.exp(d) * y),
        (sp.Max(z**2, 0), z**2),
        (sp.Min(sp.exp(x), 99), sp.exp(sp.Min(x, sp.log(98)))),
    ],
)
def test_a_false_claim_has_no_proof(left, right):
    with pytest.raises(AssertionError):
        verify.assert_equal(left, right)
    with pytest.raises(Unproved):  # even without the search for a counterexample
        prove(left, sp.sympify(right))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (sp.Min(sp.exp(d) * y, y), y),
        (verify.derivative(sp.Min(sp.exp(d) * y, sp.Min(sp.exp(d), 2) * y), x), y),
        (verify.derivative(abs(x), x), sp.sign(x)),
        (verify.derivative(sp.Min(over(abs(a[i])), x), x), when(x < over(abs(a[i])), 1, 0)),
        (over(abs(a[i])) ** 2, over(sp.Max(a[i], -a[i])) ** 2),
        (over(sp.Max(a[i], 0)) - over(sp.Min(a[i], 0)), sp.Sum(abs(a[n]), (n, 1, G))),
        (over(abs(x) * a[i]), sp.Max(x, -x) * over(a[i])),
        (over(a[i] - over(a[i]) / G), 0),
        (over(i), G * (G + 1) / 2),
        (sp.Sum(abs(a[i]), (i, 1, 2)), abs(a[1]) + abs(a[2])),
        (sp.Integral(abs(x), (x, -1, 1)), 1),
        (when(sp.Eq(G, 1), 0, G - 1), G - 1),
        (when(sp.Eq(G, 1), a[1], over(a[i])), over(a[i])),
        (when(G > 1, x, y), when(G >= 2, x, y)),
        (when(sp.Eq(x, 1), 1, x), x),
        (sp.Max(G, 1), G),
        (abs(n), sp.Max(n, -n)),
        (abs(f(x)), sp.Max(f(x), -f(x))),
        (abs(z), sp.Max(z, -z)),  # to order z is to take it for real
        (abs(x / y) ** 2, x**2 / y**2),
        (sp.Max(x, y, 0), sp.Max(x, y) - sp.Min(sp.Max(x, y), 0)),
        (sp.Min(sp.Max(x, 0.8), 1.2), sp.Piecewise((0.8, x < 0.8), (x, x < 1.2), (1.2, True))),
        (a[i], a[i]),
        (sp.Min(sp.exp(x), 2), sp.exp(sp.Min(x, sp.log(2)))),
        (sp.Min(z * y, sp.Min(z, 2) * y), when(y > 0, y * sp.Min(z, 2), z * y)),
        (verify.derivative(sp.sign(x) * x, x), sp.sign(x)),
        (1 - sp.binomial(G - 1, i) / sp.binomial(G, i), i / G),
        (sp.Sum(sp.Max(a[i], 0) + sp.Min(a[i], 0), (i, 1, 64)), sp.Sum(a[i], (i, 1, 64))),
        (sp.Sum(2 * a[i], (i, 1, 10**6)), 2 * sp.Sum(a[i], (i, 1, 10**6))),
        (2 * sp.MatrixSymbol("W", G, G), sp.MatrixSymbol("W", G, G) + sp.MatrixSymbol("W", G, G)),
    ],
)
def test_a_true_claim_is_proved(left, right):
    verify.assert_equal(left, right)


def test_a_failure_says_whether_the_claim_is_false_or_undecided():
    with pytest.raises(AssertionError, match=r"does not equal x: at x = -"):
        verify.assert_equal(abs(x), x)
    with pytest.raises(AssertionError, match=r"cannot tell .* Declare z with real=True"):
        verify.assert_equal(abs(z) ** 2, z**2)
    with pytest.raises(AssertionError, match="cannot compare"):
        verify.assert_equal(sp.Matrix([]), sp.Matrix([]))
    with pytest.raises(TypeError, match="pass a sympy expression"):
        verify.assert_equal(x > 0, x > 0)
