from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.backends.pytorch.ranges import Loop, Statement, membership, roll
from shardwright.backends.pytorch.source import Lines, identifier, literal

QUICK = settings(derandomize=True, deadline=None, max_examples=100)


def unrolled(items, shift=0):
    for item in items:
        if isinstance(item, Loop):
            for turn in range(item.count):
                yield from unrolled(item.body, shift + turn * item.stride)
        else:
            yield Statement(item.template, tuple(n + shift for n in item.numbers))


@QUICK
@given(
    st.lists(st.tuples(st.lists(st.sampled_from("ab"), max_size=3), st.integers(0, 5)), max_size=4)
)
def test_loops_unroll_to_what_was_rolled(stretches):
    statements = [
        Statement(word, (turn + offset,))
        for words, count in stretches
        for turn in range(count)
        for offset, word in enumerate(words)
    ]
    assert list(unrolled(roll(statements))) == statements


@QUICK
@given(st.sets(st.integers(2, 9)), st.booleans())
def test_a_condition_selects_exactly_the_chosen(chosen, backwards):
    span = range(9, 1, -1) if backwards else range(2, 10)
    condition = membership("i", list(chosen), span)
    assert {i for i in span if eval(condition, {"i": i})} == chosen


@QUICK
@given(st.text())
def test_a_users_text_cannot_leave_its_string_or_comment(text):
    out = Lines()
    out.docstring(text)
    out.comment(text)
    out.add(f"{identifier(text)} = [{', '.join([literal(text).text] * 20)}]")
    scope = {}
    exec(str(out), scope)  # noqa: S102
    assert scope[identifier(text)] == [text] * 20
