"""Text made safe to render as Markdown, in which a tag such as ``<think>`` would vanish."""

import re

_PIECES = re.compile(
    r"""
      (?P<fenced> ^(?P<fence>`{3,}|~{3,})[^`\n]*\n .*? ^(?P=fence)[ ]*$ )
    | (?P<escaped> \\[^\w\s] )
    | (?P<code> (?P<ticks>`+)(?!`) (?:(?!\n\s*\n).)+? (?<!`)(?P=ticks)(?!`) | `+ )
    | (?P<maths> \$\$ (?:(?!</).)+? \$\$
               | (?!\$\d[^$]*\$\d) \$ (?:(?!</|\n\s*\n)(?:\\.|[^\\$]))+ \$ )  # not two prices
    | (?P<link> <(?:[a-z][a-z\d+.-]+://|mailto:|[\w.+-]+@)[\w/][^\s<>]*>
              | \[[^\[\]<]*\]\(<[^<>\n]*>\) )
    | (?P<tag> <(?=[A-Za-z/!?]) )
    | (?P<dollar> \$ )
    | (?P<bar> \| )
    """,
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)


def escape(text: str) -> str:
    """``text`` with its tags shown as they are written. Markdown, code and maths are left alone."""
    if not any(piece["tag"] for piece in _PIECES.finditer(text)):
        return text
    # A stray dollar sign could open maths around an escaped tag.
    escaped = {"tag": "&lt;", "dollar": r"\$"}
    return _PIECES.sub(lambda piece: escaped.get(piece.lastgroup or "", piece[0]), text)


def escape_cell(text: str) -> str:
    """:func:`escape`, on one line and with no bar that would end a table's cell."""

    def bars(piece: re.Match[str]) -> str:
        if piece["escaped"]:
            return piece[0]
        text = piece[0].replace(r"\|", r"\Vert ") if piece["maths"] else piece[0]
        return text.replace("|", r"\|")

    return _PIECES.sub(bars, escape(one_line(text)))


def one_line(text: str) -> str:
    return " ".join(text.splitlines())
