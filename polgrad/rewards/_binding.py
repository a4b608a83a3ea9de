"""Which parameter of a scorer receives the prompt, the completion and each dataset column."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any

from polgrad.rewards._spelling import nearly, words
from polgrad.rewards._texts import content, response

ROLES = {
    "prompt": "prompt",
    "input": "prompt",
    "response": "completion",
    "completion": "completion",
    "output": "completion",
    "text": "text",
}
# Last words that tell against what a parameter's position would give it.
_ASKING = ("prompt", "input", "question", "query", "instruction", "problem", "p", "q")
_REPLYING = ("response", "completion", "output", "answer", "reply")
_KNOWN = ("reference", "solution", "expected", "truth", "gold", "label")


@dataclass
class Sources:
    """What fills each parameter: the text of a role, or a column. Any other keeps its default."""

    roles: dict[str, str] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.roles or name in self.columns

    def readers(self) -> list[str]:
        """The parameters that see the completion."""
        return [name for name, role in self.roles.items() if role != "prompt"]


class Binding:
    """A scorer's signature, read once.

    ``selected`` settles some parameters whatever their names. One that has both a column and a
    role takes the column if there is one.
    """

    def __init__(self, scorer: Callable[..., object], selected: Sources | None = None) -> None:
        try:
            parameters = list(inspect.signature(scorer).parameters.values())
        except ValueError:  # some built-ins have no signature
            parameters = [Parameter("completion", Parameter.POSITIONAL_ONLY)]
        if [p.kind for p in parameters] == [Parameter.POSITIONAL_ONLY]:  # as in bool(x=False, /)
            parameters = [parameters[0].replace(default=Parameter.empty)]
        kinds = {p.kind for p in parameters}
        self._any_args = Parameter.VAR_POSITIONAL in kinds
        self._any_column = Parameter.VAR_KEYWORD in kinds
        self._named = {
            p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        self._required = [name for name, p in self._named.items() if p.default is p.empty]
        self._selected = selected or Sources()
        self._bound = set(scorer.keywords) if isinstance(scorer, functools.partial) else set()

    def sources(self, columns: Mapping[str, Any], prompts: Collection[Any]) -> Sources:
        """What fills the parameters, given these columns. A ``TypeError`` refuses a guess."""
        if not self._named and self._any_args:  # a wrapper, whose inner names cannot be seen
            return Sources({}, {c: c for c in columns if self._any_column and c not in ROLES})
        if not self._named and self._any_column:
            roles = {"prompt": "prompt", "completion": "completion"}
            return Sources(roles, {c: c for c in columns if c not in roles})
        found = self._by_name(columns)
        placed = self._by_position(found)
        found.roles |= placed
        self._refuse_misspelling(found, columns)
        self._refuse_misplacing(found, placed)
        self._refuse_collision(found, placed, columns, prompts)
        if not found.readers():
            raise TypeError(
                "no parameter receives the completion, so every response would score the same; "
                "give it a parameter called response"
            )
        if self._any_column:
            found.columns |= {c: c for c in columns if c not in self._named}
        return found

    def arguments(
        self, sources: Sources, prompt: object, completion: object, row: Mapping[str, object]
    ) -> tuple[list[object], dict[str, object]]:
        """The positional and keyword arguments of one call."""
        texts = {"prompt": content(prompt), "completion": response(completion)}
        texts["text"] = f"{texts['prompt']}\n{texts['completion']}"
        given = {name: row[column] for name, column in sources.columns.items()}
        given |= {name: texts[role] for name, role in sources.roles.items()}
        if not sources.roles:
            return [texts["prompt"], texts["completion"]], given
        only_positional = [p for p in self._named.values() if p.kind == p.POSITIONAL_ONLY]
        return [given.pop(p.name, p.default) for p in only_positional], given

    def _by_name(self, columns: Collection[str]) -> Sources:
        found = Sources(dict(self._selected.roles))
        for name, column in self._selected.columns.items():
            if column in columns:
                found.columns[name] = column
                found.roles.pop(name, None)
            elif name not in found:
                raise TypeError(
                    f"the selector of {name!r} picks neither the record's input nor its output; "
                    f"pass a column called {column!r}, or select one of those two"
                )
        free = [name for name in self._named if name not in found]
        found.columns |= {name: name for name in free if name in columns and name not in ROLES}
        for role in dict.fromkeys(ROLES.values()):
            names = [name for name in free if ROLES.get(name) == role and name not in self._bound]
            selected = [name for name in found.roles if found.roles[name] == role]
            own = [name for name in names if name not in columns or name == "prompt"]
            if own or selected:  # the role is taken, so any other name for it means a column
                found.columns |= {name: name for name in names if name not in own}
                names = own
            required = [name for name in names if name in self._required]
            if required and len(selected + required) > 1:
                raise TypeError(
                    f"{_listed(selected + required)} would each receive the {role}; "
                    "keep one of them, and name any other after a column"
                )
            found.roles |= dict.fromkeys(required if required or selected else names, role)
        return found

    def _by_position(self, found: Sources) -> dict[str, str]:
        left = [name for name in self._required if name not in found]
        taken = set(found.roles.values())
        if len(left) == 2 and not taken:
            return {left[0]: "prompt", left[1]: "completion"}
        if len(left) == 1 and taken <= {"prompt"}:
            return {left[0]: "completion"}
        # The prompt comes first. A later parameter is far more likely a column that is missing.
        if taken == {"completion"} and left == list(self._named)[:1]:
            return {left[0]: "prompt"}
        if left:
            raise TypeError(
                f"nothing fills {_listed(left)}; pass a column of that name, "
                f"give it a default, or rename it to one of {', '.join(ROLES)}"
            )
        return {}

    def _refuse_misspelling(self, found: Sources, columns: Collection[str]) -> None:
        """Refuse a parameter that gets no column, and nearly spells one that nothing takes."""
        spare = [c for c in columns if c not in found.columns.values() and c != "prompt"]
        for name in self._named:
            settled = name in found.columns or name in self._selected or name in self._bound
            if settled or (name in ROLES and name in found):
                continue
            for column in spare:
                if nearly(name, column):
                    got = f"the {found.roles[name]}" if name in found else "its default"
                    raise TypeError(
                        f"{name!r} would receive {got}, but nearly spells the column {column!r}; "
                        f"rename it to {column!r} for that column, or else to something unlike it"
                    )

    def _refuse_misplacing(self, found: Sources, placed: Mapping[str, str]) -> None:
        """Refuse a position that gives a parameter the opposite of what its name says."""
        # In (question, answer), a column called answer would push the completion to the question.
        displaced = any(_says(c, (*_REPLYING, "context")) for c in found.columns)
        displaced |= bool(self._selected.columns)
        for name, role in placed.items():
            if (role == "prompt" and _says(name, _REPLYING + _KNOWN)) or (
                role == "completion" and displaced and _says(name, _ASKING)
            ):
                raise TypeError(
                    f"{name!r} would receive the {role}, by its position alone; pass a column of "
                    "that name, or rename the parameters that take texts to prompt and response"
                )

    def _refuse_collision(
        self,
        found: Sources,
        placed: Mapping[str, str],
        columns: Mapping[str, Any],
        prompts: Collection[Any],
    ) -> None:
        """Refuse a name of both a role and a column, unless only one reading makes sense."""
        # These could be the parameter that was meant for the completion.
        rivals = [name for name in placed if words(name) and not _says(name, _ASKING)]
        rivals += found.readers()
        rivals += [n for n, p in self._named.items() if n not in found and _equal(p.default, "")]
        spare = [c for c in columns if c not in found.columns.values()]
        for name, role in found.roles.items():
            if name in placed or name in self._selected or name == "prompt":
                continue
            for column in (c for c in spare if nearly(name, c)):
                if _repeats(columns[column], prompts) if role == "prompt" else rivals == [name]:
                    continue
                meaning = "prompt and completion" if role == "text" else role
                raise TypeError(
                    f"{name!r} could mean the {meaning} or the column {column!r}; for the column, "
                    "rename both it and the parameter, as to 'given'; otherwise drop the column, "
                    "or take the texts by other names, such as prompt and response"
                )


def _says(name: str, meanings: Collection[str]) -> bool:
    return any(nearly(last, meaning) for last in words(name)[-1:] for meaning in meanings)


def _equal(value: object, text: str) -> bool:
    return isinstance(value, str) and value == text


def _repeats(column: Any, prompts: Collection[Any]) -> bool:
    """Whether a column holds the prompts' own text, so that it does not matter which is meant."""
    try:
        return list(map(content, column)) == list(map(content, prompts))
    except TypeError:
        return False


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names))
