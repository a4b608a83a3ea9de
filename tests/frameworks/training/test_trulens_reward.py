"""Real TruLens metrics as rewards, and their records in its local database."""

import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from trulens.core import Metric, Provider, Selector, TruSession
from trulens.core.metric.metric import SkipEval

from polgrad.rewards import RewardFunction

PROMPTS = ["2 + 2?", "2 + 3?"]
COMPLETIONS = ["it is 4", "it is 5"]


@pytest.fixture(scope="module", autouse=True)
def session(tmp_path_factory):
    return TruSession(database_url=f"sqlite:///{tmp_path_factory.mktemp('trulens')}/db.sqlite")


def has_four(response):
    return 0.75 if "4" in response else 0.0


def recorded(session, app_name, metric):
    records, metrics = session.get_records_and_feedback(app_name=app_name)
    assert metrics == [metric]
    rows = records[["app_version", "input", "output", metric]].astype(object).fillna("unscored")
    return sorted(rows.itertuples(index=False, name=None))


def test_a_metric_is_mapped_to_minus_one_and_one_unless_told_otherwise():
    metric = Metric(implementation=has_four, name="Four")
    assert not callable(metric.implementation)
    reward = RewardFunction.from_metric(metric)
    assert (reward.__name__, reward(PROMPTS, COMPLETIONS)) == ("Four", [0.5, -1])
    assert RewardFunction.from_metric(metric, "identity")(PROMPTS, COMPLETIONS) == [0.75, 0]


def test_selectors_columns_and_bound_arguments_reach_the_implementation():
    def judge(reply, question, answer, strictness):
        return float((question, reply, answer, strictness) == ("P", "C", "A", 3)), {"why": "so"}

    selectors = {"reply": Selector.select_record_output()}
    selectors["question"] = Selector.select_record_input()
    metric = Metric(implementation=judge, selectors=selectors).with_arguments(strictness=3)
    chat = [{"role": "assistant", "content": "C"}]
    assert RewardFunction.from_metric(metric).score("P", chat, answer="A", unused=0) == 1


class Judge(Provider):
    def relevance(self, prompt, response, criteria=None, min_score_val=0, max_score_val=3):
        return -1.0 if "5" in response else float(criteria == "be brief")


def test_a_providers_method_gets_its_criteria_and_an_unparsed_verdict_is_unscored():
    metric = Metric(implementation=Judge().relevance, criteria="be brief")
    assert RewardFunction.from_metric(metric, "identity")(PROMPTS, COMPLETIONS) == [1, None]


def test_a_skipped_evaluation_is_unscored_and_any_other_error_names_the_row():
    def skips(response):
        if "5" in response:
            raise SkipEval("no verdict")
        return 1 / ("4" in response)

    async def skips_later(response):
        return skips(response)

    for implementation in (skips, skips_later):
        reward = RewardFunction.from_metric(Metric(implementation=implementation), concurrency=2)
        assert reward(PROMPTS, COMPLETIONS) == [1, None]
        with pytest.raises(RuntimeError, match="'skips.*', row 1: it raised"):
            reward(PROMPTS, ["4", "6"])


def test_a_metric_that_is_better_when_lower_rewards_the_lower_score():
    metric = Metric(implementation=has_four, higher_is_better=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert RewardFunction.from_metric(metric)(PROMPTS, COMPLETIONS) == [-0.5, 1]
        assert RewardFunction.from_metric(metric, lambda x: -x)(PROMPTS, COMPLETIONS) == [-0.75, 0]
    with pytest.warns(UserWarning, match="better when lower"):
        assert RewardFunction.from_metric(metric, "identity").score("", "4") == 0.75
    unparsed = Metric(implementation=lambda response: -1, higher_is_better=False)
    assert RewardFunction.from_metric(unparsed).score("", "") is None


INPUT, OUTPUT = Selector.select_record_input(), Selector.select_record_output()
CONTEXT = Selector.select_context(collect_list=False)


def selecting(implementation, **selectors):
    metric = Metric(implementation=implementation, selectors=selectors)
    return RewardFunction.from_metric(metric, "identity")


@pytest.mark.parametrize("others", [{}, {"statement": OUTPUT}])
def test_any_other_selector_is_filled_from_a_column_or_refused(others):
    def grounded(source, statement):
        return (source, statement) == ("S", "C")

    reward = selecting(grounded, source=CONTEXT, **others)
    assert reward.score("P", "C", source="S") == 1
    with pytest.raises(TypeError, match="pass a column called 'source'"):
        reward.score("P", "C")


def test_a_selector_outranks_a_name_and_a_default():
    reward = selecting(lambda response, text="": response == text, text=CONTEXT)
    assert reward.score("P", "C", text="C") == 1
    with pytest.raises(TypeError, match="pass a column called 'text'"):
        reward.score("P", "C")

    def swapped(prompt, response, output):
        return (prompt, response, output) == ("C", "P", "O")

    reward = selecting(swapped, prompt=OUTPUT, response=INPUT)
    assert reward.score("P", "C", output="O", response="R") == 1


@pytest.mark.parametrize("others", [{}, {"question": INPUT}])
@pytest.mark.parametrize("row", [{}, {"context": "S"}])
def test_a_metric_of_the_retrieval_alone_is_refused(others, row):
    with pytest.raises(TypeError, match="'context' picks neither|receives? the completion"):
        selecting(lambda question, context: 1, context=CONTEXT, **others).score("P", "C", **row)


def test_a_selector_of_a_column_reads_that_column():
    columns = {"a": Selector.from_column("gold"), "b": Selector.from_column("response")}
    assert selecting(lambda a, b: (a, b) == ("G", "C"), **columns).score("P", "C", gold="G") == 1


def test_a_list_is_evaluated_whole_or_item_by_item_as_its_selector_says():
    def quotes(source, response):
        return float(response in source), {}

    async def quotes_later(source, response):
        return quotes(source, response)

    row = {"source": ["a cat", "a dog", "cats", "cows"]}
    whole = Selector.select_context(collect_list=True)
    assert selecting(quotes, source=whole).score("P", "cat", **row) == 0
    for implementation in (quotes, quotes_later):
        assert selecting(implementation, source=CONTEXT).score("P", "cat", **row) == 0.5
    best = Metric(implementation=quotes, selectors={"source": CONTEXT}, agg=max)
    assert RewardFunction.from_metric(best).score("P", "cat", **row) == 1


def test_async_scorers_run_when_trulens_is_imported_after_the_rewards():
    """TruLens replaces the standard library's thread pool as it is imported."""
    script = """
import asyncio
from polgrad.rewards import RewardFunction
import trulens.core
assert RewardFunction(lambda response: asyncio.to_thread(len, response)).score("", "abc") == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_a_bare_function_is_refused():
    with pytest.raises(TypeError, match="pass a TruLens Metric"):
        RewardFunction.from_metric(has_four)


def test_each_evaluation_is_recorded_with_its_raw_score_and_is_made_once(session):
    calls = []

    def counted(response):
        calls.append(response)
        return has_four(response) if response != "pass" else -1.0

    names = {"app_name": "sums", "app_version": "v1"}
    reward = RewardFunction.from_metric(Metric(implementation=counted), concurrency=2, **names)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert reward(PROMPTS, COMPLETIONS) == [0.5, -1]
        assert reward.score([{"role": "user", "content": "9 + 9?"}], "pass") is None
    assert recorded(session, "sums", "counted") == [
        ("v1", "2 + 2?", "it is 4", 0.75),
        ("v1", "2 + 3?", "it is 5", 0.0),
        ("v1", "9 + 9?", "pass", "unscored"),
    ]
    assert sorted(calls) == [*COMPLETIONS, "pass"]


def test_nothing_is_recorded_without_names(session):
    before = len(session.get_records_and_feedback()[0])
    RewardFunction.from_metric(Metric(implementation=has_four))(PROMPTS, COMPLETIONS)
    session.force_flush()
    assert len(session.get_records_and_feedback()[0]) == before


@pytest.mark.parametrize("broken", ["insert_app", "insert_events"])
def test_a_failing_database_warns_and_loses_no_reward(session, monkeypatch, broken):
    def fail(*args, **kwargs):
        raise OSError("disk full")

    names = {"app_name": broken, "app_version": "v1"}
    reward = RewardFunction.from_metric(Metric(implementation=has_four), **names)
    with monkeypatch.context() as patch:
        patch.setattr(type(session.connector.db), broken, fail)
        with pytest.warns(RuntimeWarning, match="TruLens could not record 'has_four'"):
            assert reward(PROMPTS, COMPLETIONS) == [0.5, -1]
    assert reward.score("again", "4") == 0.5
    assert recorded(session, broken, "has_four") == [("v1", "again", "4", 0.75)]


def test_the_books_listing_scores_and_records(session):
    reward = runpy.run_path(Path(__file__).parents[3] / "examples/trulens_reward.py")["reward"]
    assert reward(["who wrote it"], ["Ada wrote it"]) == [pytest.approx(1 / 3)]
    expected = ("run-1", "who wrote it", "Ada wrote it", pytest.approx(2 / 3))
    assert recorded(session, "my-policy", "overlap") == [expected]
