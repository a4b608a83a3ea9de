"""``RewardFunction``: a scorer of one response, called as a trainer calls its rewards."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from numbers import Real
from typing import Any

from polgrad import _checks, _parts
from polgrad.rewards._binding import Binding
from polgrad.rewards._loops import Waiter
from polgrad.rewards._texts import content, response

Transform = str | Callable[[float], float]
_Scored = tuple[float | None, float | None]  # a score, and the reward that it becomes

_TRANSFORMS: dict[str, Callable[[float], float]] = {
    "identity": lambda x: x,
    "2x-1": lambda x: 2 * x - 1,
    "1-2x": lambda x: 1 - 2 * x,
}
_unnamed = itertools.count(1)


class RewardFunction:
    """Turn a scorer of one response into a reward function with TRL's calling convention.

    The scorer's parameters are filled by name:

    - ``prompt`` or ``input``: the prompt.
    - ``response``, ``completion`` or ``output``: the completion.
    - ``text``: the prompt, a newline and the completion.
    - A dataset column's name: this row's value. ``**kwargs`` takes every column.

    Other parameters keep their defaults. Those without one are filled by position, with
    ``(prompt, completion)``, or with the completion if there is only one. Chat messages arrive
    as their contents, joined by newlines. Of a completion, only the assistant's turns count.

    A column may share a name from that list. In ``(response, output)``, ``output`` is then the
    column, and alone it is the completion. A ``TypeError`` refuses a name that could mean either,
    a parameter that nearly spells a column, a position that contradicts a parameter's name, and
    a scorer that would never see the completion.

    The scorer may be ``async``, and may itself call reward functions. It returns a number, a bool,
    ``(score, metadata)``, or ``None`` for a response that it cannot score. ``None`` and NaN come
    back as ``None``. Any other score goes through ``transform``: ``"identity"``, ``"2x-1"``,
    ``"1-2x"`` or a function.

    Up to ``concurrency`` rows are scored at once, in threads; results keep their order.
    ``name`` labels the reward in logs. By default it is the scorer's, or for a lambda or a
    callable object a numbered one.
    """

    def __init__(
        self,
        scorer: Callable[..., Any],
        transform: Transform = "identity",
        *,
        name: str | None = None,
        concurrency: int = 1,
    ) -> None:
        if not callable(scorer):
            raise TypeError(f"scorer got {scorer!r}; pass a function that scores one response")
        if not isinstance(name, str | None):
            raise TypeError(f"name got {name!r}; pass a string")
        self.__name__ = name or _name(scorer)
        if not callable(transform) and transform not in list(_TRANSFORMS):
            raise ValueError(
                f"transform got {transform!r} for scorer {self.__name__!r}; "
                "pass 'identity', '2x-1', '1-2x' or a function"
            )
        _checks.count("concurrency", concurrency)
        self._scorer, self._transform, self._concurrency = scorer, transform, concurrency
        self._binding = Binding(scorer)
        self._record: Callable[[list[tuple[str, str, float | None]]], None] | None = None

    @classmethod
    def from_metric(
        cls,
        metric: Any,
        transform: Transform = "2x-1",
        *,
        app_name: str | None = None,
        app_version: str | None = None,
        name: str | None = None,
        concurrency: int = 1,
    ) -> "RewardFunction":
        """A reward from a TruLens ``Metric``, with its bound arguments and its criteria.

        Selectors of the record's input and output receive the prompt and the completion. Any
        other selector, such as one of retrieved context, needs a column: the one that it names,
        or else one named after its parameter. For a metric with ``higher_is_better=False``,
        ``"2x-1"`` becomes ``"1-2x"``, so that the better response gets the higher reward.

        ``SkipEval`` leaves a response unscored. So does -1, TruLens's mark for a verdict that it
        could not parse, when it comes from a provider's method or would go through either map.

        Given ``app_name`` and ``app_version``, every evaluation is recorded in the current
        ``TruSession``, with its score before the transform. A failure to record is a warning,
        and the rewards are still returned.
        """
        if (app_name is None) != (app_version is None):
            raise ValueError(
                f"got app_name={app_name!r} and app_version={app_version!r}; "
                "pass both to record in TruLens, or neither"
            )
        from polgrad.rewards import _trulens

        scorer = _trulens.MetricScorer(metric, transform)
        if transform == "2x-1" and not metric.higher_is_better:
            transform = "1-2x"
        reward = cls(scorer, transform, name=name or metric.name, concurrency=concurrency)
        reward._binding = Binding(scorer, scorer.selected)
        if app_name is not None and app_version is not None:
            reward._record = _trulens.Recorder(metric, app_name, app_version)
        return reward

    def __call__(
        self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any
    ) -> list[float | None]:
        """Score a batch. A keyword that is not a list, such as ``trainer_state``, is not split."""
        self._require_rows({"completions": completions, "prompts": prompts}, completions)
        try:
            sources = self._binding.sources(columns, prompts)
        except TypeError as error:
            raise TypeError(f"scorer {self.__name__!r}: {error}") from None
        used = sources.columns.values()
        per_row = {name: columns[name] for name in used if _is_column(columns[name])}
        self._require_rows(per_row, completions)

        def score(i: int) -> _Scored:
            where = f"scorer {self.__name__!r}, row {i}"
            row = columns | {name: x[i] for name, x in per_row.items()}
            try:
                args, kwargs = self._binding.arguments(sources, prompts[i], completions[i], row)
            except TypeError as error:
                raise TypeError(f"{where}: {error}") from None
            return self._score(where, functools.partial(self._scorer, *args, **kwargs), wait)

        with Waiter() as wait:
            if self._concurrency == 1:  # in the caller's thread, where signal-based timeouts work
                scored = [score(i) for i in range(len(completions))]
            else:
                with ThreadPoolExecutor(self._concurrency) as pool:
                    scored = list(pool.map(score, range(len(completions))))
        if self._record is not None:
            rows = zip(prompts, completions, scored)
            self._record([(content(p), response(c), raw) for p, c, (raw, _) in rows])
        return [reward for _, reward in scored]

    def score(self, prompt: Any, completion: Any, **row: Any) -> float | None:
        """Score one pair. The keywords are its own values of the dataset's columns."""
        return self([prompt], [completion], **{name: [x] for name, x in row.items()})[0]

    def __repr__(self) -> str:
        return f"RewardFunction({self.__name__}, transform={_parts.label(self._transform)})"

    def _require_rows(self, columns: Mapping[str, Any], completions: Sequence[Any]) -> None:
        for name, x in columns.items():
            if not _is_column(x):
                raise TypeError(
                    f"scorer {self.__name__!r}: {name} got a {type(x).__name__}; "
                    "pass a list, or call .score(prompt, completion)"
                )
            if len(x) != len(completions):
                raise ValueError(
                    f"scorer {self.__name__!r}, row {min(len(x), len(completions))}: {name} got "
                    f"length {len(x)}; pass one for each of {len(completions)} completions"
                )

    def _score(self, where: str, call: Callable[[], object], wait: Waiter) -> _Scored:
        result = _run(f"{where}: it", call, wait)
        if isinstance(result, tuple) and len(result) == 2:
            result = result[0]
        score = reward = _number(f"{where}: it", result)
        if score is not None:
            f = self._transform if callable(self._transform) else _TRANSFORMS[self._transform]
            who = f"{where}: its transform"
            reward = _number(who, _run(who, functools.partial(f, score), wait))
        return score, reward


def _name(scorer: object) -> str:
    label = _parts.label(scorer)
    if isinstance(scorer, functools.partial) and not scorer.args and "<lambda>" not in label:
        return label
    if getattr(scorer, "__name__", "<lambda>") != "<lambda>":
        return label
    return f"{label.replace('<lambda>', 'lambda').split('(')[0]}_{next(_unnamed)}"


def _is_column(x: object) -> bool:
    if isinstance(x, str | bytes):
        return False
    return isinstance(x, Sequence) or getattr(x, "ndim", 0) > 0


def _number(who: str, result: Any) -> float | None:
    if getattr(result, "ndim", None) == 0:  # a scalar of torch or NumPy
        result = result.item()
    if not isinstance(result, Real | Decimal | None):
        raise TypeError(
            f"{who} returned {result!r}; return a number, a bool, (score, metadata) or None"
        )
    if result is not None and math.isinf(result):
        raise ValueError(f"{who} returned {result}; return a finite number, or None")
    return None if result is None or math.isnan(result) else float(result)


def _run(who: str, call: Callable[[], object], wait: Waiter) -> object:
    try:
        result = call()
        return wait(result) if inspect.isawaitable(result) else result
    except Exception as error:
        raise RuntimeError(f"{who} raised {type(error).__name__}: {error}") from error
