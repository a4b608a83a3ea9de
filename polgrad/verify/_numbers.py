"""Comparing numbers: exact ones, sampled ones, and those quoted in prose."""

import re
from decimal import Decimal
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polgrad import _checks
from polgrad._display import Markdown

# A comma may only group thousands: "0,5" is not five.
_QUOTED = re.compile(r"[+-]?([1-9]\d{0,2}(,\d{3})+|\d+|(?=\.\d))(\.\d*)?([eE][+-]?\d+)? ?%?")
_INFLATION = 5  # of the standard error, from which the samples that cause it count as outliers


class Estimate(NamedTuple):
    """A Monte Carlo mean, with its standard error."""

    mean: Tensor
    standard_error: Tensor


def assert_close(
    actual: Any, expected: Any, *, rtol: float = 1e-9, atol: float = 1e-12, name: str = ""
) -> None:
    """Require ``|actual - expected| <= atol + rtol |expected|`` everywhere. A NaN fails.

    Each side is a number, a tensor, a sympy value, or nested lists of these. The shapes must
    match, except that ``expected`` may be one number.
    """
    _checks.number("rtol", rtol, at_least=0)
    _checks.number("atol", atol, at_least=0)
    a, b = _float64(actual), _float64(expected)
    prefix = f"{name}: " if name else ""
    if (b.ndim and a.shape != b.shape) or not a.numel():
        raise AssertionError(f"{prefix}cannot compare shapes {list(a.shape)} and {list(b.shape)}")
    b = b.expand_as(a)
    wrong = torch.nonzero(~torch.isclose(a, b, rtol=rtol, atol=atol))
    if len(wrong):
        index = tuple(wrong[0].tolist())
        where = f" at {list(index)} ({len(wrong)} of {a.numel()} entries differ)" if index else ""
        raise AssertionError(f"{prefix}got {a[index]:.10g}, expected {b[index]:.10g}{where}")


def assert_quoted(quoted: str, actual: Any) -> None:
    """Require that ``actual`` rounds to the number as written, like ``"0.9996"`` or ``"41%"``."""
    text = quoted.strip().replace("−", "-") if isinstance(quoted, str) else ""
    if not _QUOTED.fullmatch(text):
        raise ValueError(
            f"quoted got {quoted!r}; pass a number as text, with a point before any decimals "
            "and commas only between thousands, like '1,200.25'"
        )
    written = Decimal(text.replace(",", "").removesuffix("%"))
    value = float(_float64(actual)) * (100 if text.endswith("%") else 1)
    half_unit = 0.5 * 10.0 ** int(written.as_tuple().exponent)
    if not abs(value - float(written)) <= half_unit * (1 + 1e-9):
        raise AssertionError(f"the text says {quoted}, but the run gives {value:.10g}")


def estimate(samples: Tensor) -> Estimate:
    """The mean of independent samples along the first axis, with its standard error."""
    x = _float64(_checks.tensor("samples", samples))
    if x.ndim == 0 or len(x) < 2:
        raise ValueError(f"samples got shape {list(x.shape)}; pass two or more along axis 0")
    return Estimate(x.mean(0), x.std(0) / len(x) ** 0.5)


def assert_mean(samples: Tensor, expected: Any, *, z: float = 4.0) -> Markdown:
    """Require the samples' mean to lie within ``z`` standard errors of ``expected``.

    With many samples, ``z=4`` rejects a true value about once in 16,000 coordinates. The
    standard error is itself estimated. If a few samples decide it, the check cannot tell, and
    fails. It cannot know of rare values that were never drawn.
    """
    _checks.number("z", z, above=0)
    mean, error = estimate(samples)
    target = _checks.shaped("expected", _float64(expected), mean.shape, [])
    gap = (mean - target).abs()
    # Constant samples have no standard error, and may differ from the target by rounding alone.
    rounding = 1e-15 + 1e-12 * target.abs()
    errors = torch.where(gap <= rounding, 0.0, gap / error).max()
    if not (errors <= z and target.isfinite().all()):
        raise AssertionError(
            f"the mean {mean.tolist()} is {errors:.1f} standard errors from {target.tolist()}; "
            f"at most {z:g} are allowed"
        )
    if _rests_on_outliers(_float64(samples), target, z)[error > rounding].any():
        raise AssertionError(
            f"cannot tell whether the mean is {target.tolist()}: it is within reach only because a "
            f"few of the {len(samples):,} samples raise the standard error to {error.tolist()}; "
            "draw more, or remove the cause of the outliers"
        )
    return Markdown(
        f"✓ The mean of {len(samples):,} samples is within {errors:.1f} standard errors "
        f"of the exact value ({z:g} allowed)."
    )


def _rests_on_outliers(x: Tensor, target: Tensor, z: float) -> Tensor:
    """For each coordinate, whether the standard error that admits ``target`` is not to be trusted.

    Up to three outliers say nothing of how often they occur. Up to 20 may be a rare reward, but
    cannot excuse a target that lies on the other side of the usual samples.
    """
    (mean, error), n = estimate(x), len(x)
    by_distance = x.gather(0, (x - x.median(0).values).abs().argsort(0))
    most, usual = (estimate(by_distance[: n - k]) for k in (min(3, n // 20), min(20, (n - 1) // 2)))
    against = (mean - usual.mean).sign() * (usual.mean - target) > z * usual.standard_error
    against |= (target <= x.amin(0)) | (target >= x.amax(0))
    lone = ~(error <= _INFLATION * most.standard_error) | error.isinf()
    return lone | (against & (error > _INFLATION * usual.standard_error))


def _float64(x: Any) -> Tensor:
    if isinstance(x, Tensor):
        return _checks.tensor("a value", x).detach().cpu().double()
    if hasattr(x, "tolist"):  # a NumPy array or a sympy matrix
        x = x.tolist()
    if isinstance(x, list | tuple):
        return torch.stack([_float64(item) for item in x]) if x else torch.empty(0).double()
    return torch.tensor(float(x), dtype=torch.float64)
