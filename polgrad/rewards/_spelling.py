"""Whether two names were probably meant to be one."""

import difflib
import re


def words(name: str) -> list[str]:
    """The words and numbers of a name, in lower case and in the singular."""
    found = re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return [re.sub(r"(?<=..)s$", "", re.sub(r"ies$", "y", word)) for word in found]


def nearly(a: str, b: str) -> bool:
    """True across case, plurals and typos. ``question_id`` is no misspelling of ``question``."""
    x, y = words(a), words(b)
    if len(x) == len(y):
        return all(map(_close, x, y))
    return not (set(x) <= set(y) or set(y) <= set(x)) and _close("".join(x), "".join(y))


def _close(a: str, b: str) -> bool:
    swapped = len(a) > 3 and sorted(a) == sorted(b)
    return swapped or difflib.SequenceMatcher(None, a, b).ratio() >= 0.8
