"""The text of a prompt or a completion, given as a string or as chat messages."""

from collections.abc import Mapping
from typing import Any

_POLICY = ("assistant", "model")


def content(value: Any) -> str:
    """The bare text of a string, a chat message, or a list of messages or of content parts."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping) and {"role", "content", "type"} & value.keys():
        return content(value.get("content") or value.get("text") or "")  # an image has no text
    if isinstance(value, list | tuple):
        return "\n".join(text for text in map(content, value) if text)
    raise TypeError(f"a prompt or completion holds {value!r}; pass text or chat messages")


def response(completion: Any) -> str:
    """What the policy wrote: the assistant's turns, and none of a tool's or a user's."""
    turns = completion if isinstance(completion, list | tuple) else [completion]
    if turns and not any(map(_is_own, turns)):
        raise TypeError(
            f"the completion has no turn of the assistant's, only {turns!r}; "
            "give the policy's messages the role 'assistant'"
        )
    return content(_own(completion))


def _is_own(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return True
    role, kind = str(part.get("role", "assistant")), str(part.get("type"))
    return role.lower() in _POLICY and not kind.endswith("tool_result")


def _own(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_own(part) for part in value if _is_own(part)]
    if isinstance(value, Mapping) and "content" in value:
        return {**value, "content": _own(value["content"])}
    return value
