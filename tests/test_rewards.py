import asyncio
import functools
import math
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
import torch

from polgrad.rewards import RewardFunction, _loops

PROMPTS = ["2 + 2?", "2 + 3?"]
COMPLETIONS = ["it is 4", "it is 5"]


def has_four(response):
    return "4" in response


def correct(response, answer):
    return answer in response


def test_chat_completions_arrive_as_their_content():
    chat = [[{"role": "assistant", "content": text}] for text in COMPLETIONS]
    assert RewardFunction(has_four)(prompts=PROMPTS, completions=chat) == [1, 0]


def test_the_trainers_extras_are_not_passed_to_a_scorer_that_takes_neither():
    extras = {"completion_ids": [[1], [2]], "trainer_state": object(), "unused": [1, 2, 3]}
    assert RewardFunction(has_four)(prompts=PROMPTS, completions=COMPLETIONS, **extras) == [1, 0]


def test_each_row_gets_its_own_value_of_a_column():
    assert RewardFunction(correct)(PROMPTS, COMPLETIONS, answer=["4", "5"]) == [1, 1]
    assert RewardFunction(correct)(PROMPTS, COMPLETIONS, answer=["5", "4"]) == [0, 0]
    weighted = RewardFunction(lambda response, weight: weight)
    assert weighted(PROMPTS, COMPLETIONS, weight=torch.tensor([2, 3])) == [2, 3]


def test_a_single_pair_takes_its_columns_unsplit():
    reward = RewardFunction(lambda response, answers: response in answers, "2x-1")
    assert reward.score("2 + 2?", "four", answers=["4", "four"]) == 1
    assert reward.score("2 + 2?", "5", answers=["4", "four"]) == -1


@pytest.mark.parametrize(
    "scorer",
    [
        lambda response: response == "C",
        lambda anything: anything == "C",
        lambda text: text == "P\nC",
        lambda response, prompt: (prompt, response) == ("P", "C"),
        lambda output, input: (input, output) == ("P", "C"),
        lambda *, completion, prompt="": (prompt, completion) == ("P", "C"),
        lambda a, b: (a, b) == ("P", "C"),
        lambda a, b, /: (a, b) == ("P", "C"),
        lambda question, response: (question, response) == ("P", "C"),
        lambda reply, prompt: (prompt, reply) == ("P", "C"),
        lambda reply, limit=3: (reply, limit) == ("C", 3),
        lambda limit=3, response="", /: (response, limit) == ("C", 3),
        lambda answer, reply: (reply, answer) == ("C", "A"),
        lambda a, b, answer="": (a, b, answer) == ("P", "C", "A"),
        lambda response, step: (response, step) == ("C", 7),
        lambda response, **rest: rest == {"answer": "A", "output": "the dataset's own", "step": 7},
        lambda *args: args == ("P", "C"),
        lambda **kwargs: (kwargs["prompt"], kwargs["completion"]) == ("P", "C"),
        functools.partial(lambda reply, wanted: reply == wanted, wanted="C"),
        len,
        bool,
    ],
)
def test_parameters_are_filled_by_name_and_then_by_position(scorer):
    columns = {"answer": ["A"], "output": ["the dataset's own"], "step": 7}
    assert RewardFunction(scorer)(["P"], ["C"], **columns) == [1]


COMMON = {"input": "I", "output": "O", "text": "T", "prompt": "P", "response": "R", "answer": "A"}


def received(parameters, **row):
    """What a scorer with these parameters is given, for the prompt P and the completion C."""
    seen = []
    scorer = eval(f"lambda {parameters}: keep(dict(locals())) or 0", {"keep": seen.append})
    RewardFunction(scorer)(["P"], ["C"], **{name: [x] for name, x in row.items()})
    return "|".join(str(x) for x in seen[0].values())


@pytest.mark.parametrize(
    ("parameters", "row", "expected"),
    [
        ("response", COMMON, "C"),
        ("output", COMMON, "C"),
        ("text", COMMON, "P\nC"),
        ("prompt, response, answer", COMMON, "P|C|A"),
        ("prompt, text", COMMON, "P|P\nC"),
        ("question, output", COMMON, "P|C"),
        ("_, output", COMMON, "P|C"),
        ("text1, text2", COMMON, "P|C"),
        ("prompt, input, completion, output, response", COMMON, "P|I|C|O|R"),
        ("response, output", {"output": "O"}, "C|O"),
        ("output, response=None", {"output": "O"}, "O|C"),
        ("response, completion", {"completion": "O"}, "C|O"),
        ("response, output=None", {}, "C|None"),
        ("response, text", {}, "C|P\nC"),
        ("input, output", {"input": "P", "output": "O"}, "P|C"),
        ("input, completion", {"input_ids": [1], "completion_ids": [2]}, "P|C"),
        ("question, answer", {"question_id": 1, "answer_type": 2}, "P|C"),
        ("query, schema", {"schema": "S"}, "C|S"),
        ("response, answer, answers=0", {"answer": "A"}, "C|A|0"),
        ("response, max_reply_length=9", {"min_reply_length": 1}, "C|9"),
        ("response, **rest", {"text": "T"}, "C|{'text': 'T'}"),
    ],
)
def test_a_name_with_one_sensible_reading_gets_it(parameters, row, expected):
    assert received(parameters, **row) == expected


@pytest.mark.parametrize(
    ("parameters", "columns", "message"),
    [
        ("response, text", "text", "'text' could mean"),
        ("response, text=''", "Texts", "'text' could mean"),
        ("input, response", "input", "'input' could mean the prompt or the column"),
        ("guess, output", "output", "'output' could mean"),
        ("output, guess=''", "output", "'output' could mean"),
        ("text, output", "output", "'output' could mean"),
        ("response, output", "", "would each receive the completion"),
        ("response, output", "output response", "would each receive the completion"),
        ("prompt, input, response", "", "would each receive the prompt"),
        ("answr, response", "answer", "the prompt, but nearly spells the column 'answer'"),
        ("answr", "answer", "the completion, but nearly spells"),
        ("response, Answer=None", "answer", "its default, but nearly spells"),
        ("response, output=None", "outputs", "nearly spells"),
        ("query, response", "queries", "nearly spells"),
        ("glod, response", "gold", "nearly spells"),
        ("groundtruth, response", "ground_truth", "nearly spells"),
        ("testCase, guess, **rest", "test_cases", "nearly spells"),
        ("answer, response", "solution", "'answer' would receive the prompt"),
        ("respons, promt", "", "'respons' would receive the prompt"),
        ("question, answer", "answer", "'question' would receive the completion"),
        ("prompt", "", "no parameter receives the completion"),
        ("prompt, reply=''", "", "no parameter receives the completion"),
        ("prompt, reply='', **rest", "", "no parameter receives the completion"),
        ("answer", "answer", "no parameter receives the completion"),
        ("answer, **rest", "answer", "no parameter receives the completion"),
        ("", "", "no parameter receives the completion"),
    ],
)
def test_a_guess_at_what_a_parameter_means_is_refused(parameters, columns, message):
    with pytest.raises(TypeError, match=message):
        received(parameters, **dict.fromkeys(columns.split(), "X"))


def test_a_keyword_bound_by_partial_is_not_taken_for_a_role():
    scorer = functools.partial(lambda response, text: response in text, text="4")
    assert RewardFunction(scorer)(["", ""], ["4", "5"]) == [1, 0]


@pytest.mark.parametrize("role", ["tool", "user", "system", "ipython"])
def test_only_the_assistants_turns_are_the_response(role):
    parts = [{"type": "tool_result", "content": "4"}, {"type": "text", "text": "5"}]
    chat = [{"role": "assistant", "content": "hm"}, {"role": role, "content": "4"}]
    chat.append({"role": "assistant", "content": parts})
    reward = RewardFunction(lambda response, text: (response, text) == ("hm\n5", "4\nhm\n5"))
    assert reward.score(chat[1:2], chat) == 1
    for completion in (chat[1], chat[1:2]):
        with pytest.raises(TypeError, match="no turn of the assistant's"):
            reward.score("P", completion)


def test_conversations_and_content_parts_are_joined():
    prompt = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]},
    ]
    reply = [{"role": "assistant", "tool_calls": []}, {"role": "assistant", "content": "A cat."}]
    reward = RewardFunction(lambda text: text == "Be brief.\nWhat is it?\nA cat.")
    assert reward.score(prompt, reply) == 1


@pytest.mark.parametrize(
    ("result", "identity", "centred"),
    [
        (0.25, 0.25, -0.5),
        (3, 3.0, 5.0),
        (False, 0.0, -1.0),
        (Fraction(1, 2), 0.5, 0.0),
        (torch.tensor(True), 1.0, 1.0),
        ((0.75, {"reason": "fine"}), 0.75, 0.5),
        (None, None, None),
        ((None, {}), None, None),
        (math.nan, None, None),
    ],
)
def test_results_and_transforms(result, identity, centred):
    for transform, expected in [("identity", identity), ("2x-1", centred)]:
        reward = RewardFunction(lambda response: result, transform).score("", "")
        assert (reward, type(reward)) == (expected, type(expected))


def test_a_transform_may_be_a_function():
    assert RewardFunction(len, transform=math.sqrt)(["", ""], ["four", ""]) == [2, 0]


@pytest.mark.parametrize("bad", ["0.5", [1.0], {"score": 1}, (1, 2, 3), ("a", {}), 1j, math.inf])
def test_any_other_result_names_the_scorer_and_the_row(bad):
    def judge(response):
        return 1 if "4" in response else bad

    with pytest.raises((TypeError, ValueError), match="scorer 'judge', row 1: it returned"):
        RewardFunction(judge)(PROMPTS, COMPLETIONS)


@pytest.mark.parametrize("concurrency", [1, 2])
def test_an_exception_names_the_scorer_and_the_row(concurrency):
    def judge(response):
        return 1 / ("4" in response)

    async def slow_judge(response):
        return judge(response)

    for scorer in (judge, slow_judge):
        with pytest.raises(RuntimeError, match=f"'{scorer.__name__}', row 1: it raised") as caught:
            RewardFunction(scorer, concurrency=concurrency)(PROMPTS, COMPLETIONS)
        assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RewardFunction("has_four"), "scorer got 'has_four'"),
        (lambda: RewardFunction(has_four, "2x+1"), r"transform got '2x\+1' for scorer 'has_four'"),
        (lambda: RewardFunction(has_four, concurrency=0), "concurrency got 0"),
        (lambda: RewardFunction(has_four, name=4), "name got 4"),
        (lambda: RewardFunction(has_four)(["P"], COMPLETIONS), "'has_four', row 1: prompts got"),
        (lambda: RewardFunction(has_four)("P", "C"), r"call \.score"),
        (lambda: RewardFunction(has_four)(["P"], [[4, 5]]), "row 0: .* holds 4; pass text"),
        (lambda: RewardFunction(has_four, math.log).score("", ""), "its transform raised"),
        (lambda: RewardFunction(has_four, str).score("", ""), "its transform returned '0.0'"),
        (lambda: RewardFunction(correct)(PROMPTS, COMPLETIONS, answer=["4"]), "answer got length"),
        (lambda: RewardFunction(correct).score("", "", answers="4"), "nothing fills 'answer'"),
        (lambda: RewardFunction(lambda a, b, c: 1).score("", ""), "nothing fills 'a', 'b', 'c'"),
        (lambda: RewardFunction(lambda a="": 1).score("", ""), "no parameter receives the comp"),
        (lambda: RewardFunction.from_metric(has_four, app_name="a"), "app_version=None; pass both"),
        (lambda: RewardFunction.from_metric(has_four, app_version="1"), "app_name=None"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call()


def test_wrapped_scorers_have_distinct_names():
    class Judge:
        def __call__(self, response):
            return 1

    partials = [functools.partial(correct, answer=answer) for answer in "45"]
    scorers = [has_four, correct, *partials, lambda r: 0, lambda r: 1, Judge(), Judge()]
    names = [RewardFunction(scorer).__name__ for scorer in scorers]
    assert names[:3] == ["has_four", "correct", "correct(answer='4')"]
    assert len(set(names)) == len(scorers)
    assert repr(RewardFunction(len, name="size")) == "RewardFunction(size, transform='identity')"


def test_concurrent_rows_keep_their_order_though_they_finish_in_reverse():
    done = [threading.Event() for _ in range(5)]
    done[4].set()

    def judge(response):
        assert done[int(response) + 1].wait(30)
        done[int(response)].set()
        return int(response)

    assert RewardFunction(judge, concurrency=4)([""] * 4, list("0123")) == [0, 1, 2, 3]


def test_async_scorers_overlap_on_one_lasting_loop_even_inside_a_running_one():
    loops, arrived = set(), asyncio.Queue()

    async def judge(response):
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(arrived.get() if "4" in response else arrived.put(None), 30)
        return "4" in response, {}

    reward = RewardFunction(judge, concurrency=2)

    async def notebook():
        return reward(PROMPTS, COMPLETIONS)

    assert reward(PROMPTS, COMPLETIONS) == asyncio.run(notebook()) == [1, 0]
    assert len(loops) == 1


def unless_it_hangs(call):
    """The result or the exception of a call, made in a thread that can be abandoned."""
    outcome = []

    def run():
        try:
            outcome.append(call())
        except BaseException as error:
            outcome.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(60)
    assert outcome, "it hangs"
    return outcome[0]


async def directly(call):
    return call()


async def through_a_sync_scorer(call):
    return [RewardFunction(lambda response: call()[0], concurrency=2).score("", "")]


async def through_a_pool(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result(60)


async def through_another_loop(call):
    return await through_a_pool(lambda: asyncio.run(directly(call)))


def countdown(route, concurrency, rows):
    """A reward whose scorer calls the same reward, as many levels deep as the response says."""

    async def scorer(response):
        deeper = [str(int(response) - 1)] * rows
        return int(response) and 1 + (await route(lambda: reward(deeper, deeper)))[0]

    reward = RewardFunction(scorer, concurrency=concurrency)
    return reward


def nest(route, concurrency, rows, depth):
    reward, texts = countdown(route, concurrency, rows), [str(depth)] * rows
    assert reward(texts, texts) == asyncio.run(directly(lambda: reward(texts, texts)))
    assert reward(texts, texts) == [depth] * rows


def test_a_scorer_may_call_a_reward_function_by_any_route():
    """In a process of its own, since a pool's stuck threads would keep this one from ending."""
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def test_blocking_the_loop_under_a_call_that_has_started_is_refused(monkeypatch):
    started, never = asyncio.Event(), asyncio.Event()

    async def inner(response):
        monkeypatch.setattr(_loops, "_DEADLOCK", 0.05)
        started.set()
        await never.wait()

    async def outer(response):
        with ThreadPoolExecutor(1) as pool:
            pending = pool.submit(RewardFunction(inner).score, "", "")
            await started.wait()
            try:
                return pending.result(30)
            finally:
                never.set()  # so that the pool can close, whatever happened
                await asyncio.wait([asyncio.wrap_future(pending)])

    error = unless_it_hangs(lambda: RewardFunction(outer).score("", ""))
    assert isinstance(error, RuntimeError) and "await asyncio.to_thread" in str(error)


def test_endless_nesting_is_refused(monkeypatch):
    monkeypatch.setattr(_loops, "_DEEPEST", 4)
    error = unless_it_hangs(lambda: countdown(directly, 1, 1).score("", "-1"))
    assert isinstance(error, RuntimeError) and "await the scorers directly" in str(error)


def test_an_async_scorer_that_exits_leaves_the_loop_running():
    async def leave(response):
        sys.exit(3)

    assert unless_it_hangs(lambda: RewardFunction(leave).score("", "")).code == 3
    assert unless_it_hangs(lambda: countdown(directly, 1, 1).score("", "1")) == 1


def test_callers_in_several_threads_share_the_loop(monkeypatch):
    monkeypatch.setattr(_loops, "_PATIENCE", 30)
    loops, together = set(), threading.Barrier(3)

    async def judge(response):
        loops.add(asyncio.get_running_loop())
        return await asyncio.to_thread(together.wait, 30)

    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(RewardFunction(judge).score, "abc", "abc")) == [0, 1, 2]
    assert len(loops) == 1


def test_it_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(RewardFunction(len, "2x-1"))).score("", "abc") == 5


def test_a_missing_extra_says_what_to_install():
    script = """
import sys
sys.modules.update(trl=None, verl=None, trulens=None)
import polgrad.integrations.verl, polgrad.rewards
for use in (
    lambda: __import__("polgrad.integrations.trl"),
    lambda: polgrad.integrations.verl.register("mine", polgrad.algorithm("dapo")),
    lambda: polgrad.rewards.RewardFunction.from_metric(len),
):
    try:
        use()
    except ImportError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    advice = [line.split("pip install ")[1] for line in done.stdout.splitlines()]
    assert advice == ["'trl>=1.16,<1.21'", "verl", "'trulens-core>=2.16'"], done.stderr


if __name__ == "__main__":
    _loops._PATIENCE = 3600  # announced nesting never waits for it
    for route in (directly, through_a_sync_scorer, asyncio.to_thread):
        nest(route, concurrency=1, rows=1, depth=40)
        nest(route, concurrency=3, rows=3, depth=3)
    _loops._PATIENCE = 0.02
    for route in (through_a_pool, through_another_loop):
        nest(route, concurrency=2, rows=2, depth=2)
