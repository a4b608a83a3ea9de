"""A TruLens ``Metric`` as a scorer, and its evaluations as TruLens records."""

import inspect
import itertools
import statistics
import warnings
from typing import Any

from polgrad.rewards._binding import ROLES, Sources

try:
    from trulens.apps.app import TruApp
    from trulens.core import Metric, Provider, Select, TruSession
    from trulens.core.metric.metric import SkipEval
    from trulens.core.otel.instrument import OtelFeedbackComputationRecordingContext
    from trulens.core.otel.utils import is_otel_tracing_enabled
    from trulens.core.utils.constants import UNPARSABLE_SCORE
    from trulens.otel.semconv.trace import SpanAttributes
except ImportError as error:
    raise ImportError("from_metric needs TruLens: pip install 'trulens-core>=2.16'") from error

# A metric passes these to its implementation itself, wherever it has a value for them.
_SETTINGS = (
    "examples",
    "criteria",
    "additional_instructions",
    "min_score_val",
    "max_score_val",
    "temperature",
    "groundedness_configs",
    "enable_trace_compression",
)
_SELECTED = {
    SpanAttributes.RECORD_ROOT.INPUT: "prompt",
    SpanAttributes.RECORD_ROOT.OUTPUT: "completion",
    str(Select.RecordInput): "prompt",
    str(Select.RecordOutput): "completion",
}


class MetricScorer:
    """Calls the metric itself, under the signature of what its implementation still needs."""

    def __init__(self, metric: Any, transform: object) -> None:
        if not isinstance(metric, Metric) or metric.imp is None:
            raise TypeError(
                f"metric got a {type(metric).__name__} with no implementation; pass a TruLens "
                "Metric(implementation=...), or pass a function to RewardFunction itself"
            )
        if not metric.higher_is_better and transform == "identity":
            warnings.warn(
                f"{metric.name!r} is better when lower, but transform='identity' rewards a "
                "higher score; leave transform at its default to reverse it",
                stacklevel=3,
            )
        self._metric = metric
        is_judge = isinstance(getattr(metric.imp, "__self__", None), Provider)
        self._unparsable = UNPARSABLE_SCORE if is_judge or transform in ("2x-1", "1-2x") else None

        filled = {name for name in _SETTINGS if getattr(metric, name, None) is not None}
        filled |= metric.implementation_kwargs.keys()
        selectors = {name: s for name, s in metric.selectors.items() if name not in filled}
        self.selected = _selected(selectors)
        self._itemised = [n for n, s in selectors.items() if not getattr(s, "collect_list", True)]
        self.__signature__ = inspect.Signature(
            [
                p.replace(kind=p.KEYWORD_ONLY)
                for name, p in metric.sig.parameters.items()
                if name not in filled and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            ]
        )

    def __call__(self, **given: object) -> object:
        # As in TruLens, collect_list=False evaluates each item of a list, and aggregates.
        lists = {n: x for n in self._itemised if isinstance(x := given[n], list | tuple)}
        calls = [given | dict(zip(lists, items)) for items in itertools.product(*lists.values())]
        results = [self._evaluate(call) for call in calls]
        if any(map(inspect.isawaitable, results)):
            return self._later(results, bool(lists))
        return self._verdict(results, bool(lists))

    def _evaluate(self, given: dict[str, object]) -> object:
        try:
            return self._metric(**given)
        except SkipEval:
            return None

    async def _later(self, results: list[Any], aggregate: bool) -> object:
        for i, result in enumerate(results):
            try:
                results[i] = await result if inspect.isawaitable(result) else result
            except SkipEval:
                results[i] = None
        return self._verdict(results, aggregate)

    def _verdict(self, results: list[Any], aggregate: bool) -> object:
        scores = [x[0] if isinstance(x, tuple) and len(x) == 2 else x for x in results]
        scores = [x for x in scores if not (isinstance(x, int | float) and x == self._unparsable)]
        scores = [x for x in scores if x is not None]
        if not scores:
            return None
        return (self._metric.agg or statistics.fmean)(scores) if aggregate else scores[0]


def _selected(selectors: dict[str, Any]) -> Sources:
    selected = Sources()
    for name, selector in selectors.items():
        key = getattr(selector, "span_attribute", None) or str(selector)
        column = getattr(selector, "dataset_column", None)
        if key in _SELECTED:
            selected.roles[name] = _SELECTED[key]
        else:
            selected.columns[name] = column or name
        if column in ROLES:  # a table of evaluations has the texts in columns, and a trainer not
            selected.roles[name] = ROLES[column]
    return selected


class _Replay:
    """The app that TruLens records: it answers with the completion that it was last given."""

    completion = ""

    def respond(self, prompt: str) -> str:
        return self.completion


class Recorder:
    """Writes a record for each response, with the metric's score attached."""

    def __init__(self, metric: Any, app_name: str, app_version: str) -> None:
        self._metric, self._replay, self._app = metric, _Replay(), None
        self._names = {"app_name": app_name, "app_version": app_version}

    def __call__(self, evaluations: list[tuple[str, str, float | None]]) -> None:
        try:
            if not is_otel_tracing_enabled():
                raise RuntimeError("TRULENS_OTEL_TRACING is switched off")
            ids = [self._write(*evaluation) for evaluation in evaluations]
            # TruLens writes from a thread of its own, which raises nothing here when it fails.
            session = TruSession()
            session.force_flush()
            if ids and session.get_events(**self._names, record_ids=ids[-1:]).empty:
                raise RuntimeError("the records did not reach its database")
        except Exception as error:
            message = f"TruLens could not record {self._metric.name!r}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _write(self, prompt: str, completion: str, score: float | None) -> str:
        replay = self._replay
        app: Any = self._app or TruApp(
            replay, main_method=replay.respond, start_evaluator=False, **self._names
        )
        self._app, replay.completion = app, completion
        with app as recording:
            replay.respond(prompt)
        record_id: str = recording.records[0].record_id
        if score is not None:
            with OtelFeedbackComputationRecordingContext(
                **self._names,
                app_id=app.app_id,
                run_name="",
                input_id="",
                target_record_id=record_id,
                feedback_name=self._metric.name,
            ) as span:
                root = SpanAttributes.EVAL_ROOT
                span.set_attribute(root.SCORE, score)
                span.set_attribute(root.HIGHER_IS_BETTER, self._metric.higher_is_better)
        return record_id
