"""Tables, as the book's own Markdown parser reads them."""

import pytest

from polgrad import toys
from polgrad._display import Markdown, table

markdown_it = pytest.importorskip("markdown_it")
dollarmath = pytest.importorskip("mdit_py_plugins.dollarmath")
PARSER = markdown_it.MarkdownIt().enable("table").use(dollarmath.dollarmath_plugin)


def pieces(text):
    """The kind and content of each piece, for each cell and paragraph."""
    blocks = PARSER.parse(text)
    assert not any(block.type == "html_block" for block in blocks)
    inline = [block.children for block in blocks if block.type == "inline"]
    return [[(piece.type, piece.content) for piece in block] for block in inline]


def everywhere(text):
    return pieces(table([text, "b"], [[text, "d"]], caption=text)._repr_markdown_())


@pytest.mark.parametrize(
    "text",
    [
        "<think>hi</think>",
        '<a href="x">',
        "<br/>",
        "<!-- hidden -->",
        "<?x?> <![CDATA[y]]>",
        "<tool:call>",
        "<|im_start|>a|b",
        "<<b>> 1 < 2 > 0",
        "costs $5 <b> or $6",
        "<a>5$</a> <b>6$</b>",
        "one ` and <b> and ``",
        "<script",
    ],
)
def test_text_is_shown_as_it_is_written(text):
    shown, b, d = ([("text", x)] for x in (text, "b", "d"))
    assert everywhere(text) == [shown, b, shown, d, shown]
    assert pieces(Markdown(text)._repr_markdown_()) == [shown]


@pytest.mark.parametrize(
    "text",
    [
        "**bold** and *slanted* &amp; [a link](<a b>)",
        "`<think>` and `` `<b>` ``",
        r"`a|b` and `a\|b` and a\|b",
        r"$a<b>c$, $ |x|<y $ and $0<x$",
        r"\<b> and \$ and \\",
        "<https://example.org/a> and <a@example.org>",
    ],
)
def test_markdown_code_and_maths_are_left_alone_beside_a_tag(text):
    for given, meant in [(text, text), (f"<i> {text} </i>", f"&lt;i> {text} &lt;/i>")]:
        assert everywhere(given)[::2] == pieces(meant) * 3


def test_a_norm_survives_in_a_cell():
    assert everywhere(r"$\|x\|$")[2] == [("math_inline", r"\Vert x\Vert ")]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_newline_stays_in_its_cell(newline):
    shown = table([f"a{newline}b"], [[f"<c>{newline}d"], ["e"]])
    assert pieces(shown._repr_markdown_()) == [[("text", x)] for x in ("a b", "<c> d", "e")]
    assert repr(shown).splitlines() == ["a b", "<c> d", "e"]


def test_a_block_of_code_or_maths_is_left_alone():
    for text in ("```python\na = '<b>'\n\nc = `<d>`\n```", "$$\na<b\n$$"):
        assert Markdown(f"{text}\n\n<e>")._repr_markdown_() == f"{text}\n\n&lt;e>"


def test_the_example_batch_shows_a_tag_in_a_heading():
    batch = toys.example_batch()
    assert pieces(batch.show({"<think>": batch.rewards})._repr_markdown_())[2] == [
        ("text", "<think>")
    ]
