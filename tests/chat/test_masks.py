"""Which tokens are trained, for each kind of chat template."""

from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scrimp import InputError
from scrimp.text.conversations._shapes import example_of, question_of
from tests.chat.models import SPECIALS, TEMPLATES, conversation, tokenizer

from scrimp.backends.causal._encoding import TooLong  # isort: skip
from scrimp.backends.causal._format import ChatFormat, Wording  # isort: skip

TWO_TURNS = conversation("dog", "cat", "man", "sea")
SYSTEM = {"role": "system", "content": "red"}
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}


def form_of(template, system=None, uses_template=True):
    return ChatFormat(
        tokenizer(template), [], "m", Wording(system, uses_template, date(2031, 1, 1))
    )


def marked(template, row, **options):
    """Return the text of each sequence, with what is trained in brackets."""
    form = form_of(template, **options)
    return [
        "".join(f"⟦{form.decode(ids)}⟧" if on else form.decode(ids) for ids, on in each.runs())
        for each in form.encode(example_of(row, "a.jsonl, line 7"), 10_000)
    ]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            "chatml",
            "<|start|>user\ndog<|end|>\n<|start|>assistant\n⟦cat<|end|>⟧\n"
            "<|start|>user\nman<|end|>\n<|start|>assistant\n⟦sea<|end|>⟧",
        ),
        (
            "headers",
            "<s>2031<|start|>user<|head|>\ndog<|end|><|start|>assistant<|head|>\n⟦cat<|end|>⟧"
            "<|start|>user<|head|>\nman<|end|><|start|>assistant<|head|>\n⟦sea<|end|>⟧",
        ),
        (
            "strict",
            "<s><|start|>user\ndog<|end|>\n<|start|>model\n⟦cat<|end|>⟧\n"
            "<|start|>user\nman<|end|>\n<|start|>model\n⟦sea<|end|>⟧",
        ),
        ("brackets", "<s>[INST] dog[/INST]⟦ cat</s>⟧[INST] man[/INST]⟦ sea</s>⟧"),
        (
            "closed",
            "<|start|>user\ndog<|end|>\n<|start|>assistant\n⟦cat<|end|>⟧\n"
            "<|start|>user\nman<|end|>\n<|start|>assistant\n⟦sea<|end|>⟧",
        ),
    ],
)
def test_every_answer_is_trained_with_its_end_and_without_its_header(template, expected):
    assert marked(template, TWO_TURNS) == [expected]


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (
            "thinking",
            conversation("dog", "<think>old</think>cat", "man", "<think>big</think>sea"),
            [
                "<|start|>user\ndog<|end|>\n<|start|>assistant\n⟦<think>old</think>cat<|end|>⟧",
                "<|start|>user\ndog<|end|>\n<|start|>assistant\ncat<|end|>\n<|start|>user\nman"
                "<|end|>\n<|start|>assistant\n⟦<think>big</think>sea<|end|>⟧",
            ],
        ),
        (
            "brackets",
            [SYSTEM, *TWO_TURNS],
            [
                "<s>[INST] red dog[/INST]⟦ cat</s>⟧",
                "<s>[INST] dog[/INST] cat</s>[INST] red man[/INST]⟦ sea</s>⟧",
            ],
        ),
        ("primed", TWO_TURNS[:2], ["<|start|>user:dog<|start|>assistant:<think>\n⟦cat</s>⟧"]),
        ("prose", TWO_TURNS[:2], ["### user:\ndog\n\n### assistant:\n⟦cat</s>⟧"]),
    ],
)
def test_a_template_that_rewrites_its_context_gives_each_answer_its_own(
    template, messages, expected
):
    assert marked(template, messages) == expected


TEXTS = st.lists(st.sampled_from([*SPECIALS, "dog", " ", "\n", "é", "\ufdd0", "\ufdd1", "<"]))
TEXTS = TEXTS.map(lambda parts: "".join(parts) + "x")
FORMS = {name: form_of(name) for name in TEMPLATES}


@given(
    st.sampled_from(sorted(TEMPLATES)), st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3)
)
def test_any_answer_follows_the_ids_of_its_prompt_and_has_one_special_token(template, turns):
    form = FORMS[template]
    messages = conversation(*(text for turn in turns for text in turn))
    found = []
    for sequence in form.encode(example_of(messages, ""), 10_000):
        before = []
        for ids, is_trained in sequence.runs():
            if is_trained:
                found.append((list(before), ids))
            before += ids
    assert len(found) == len(turns)
    for number, (prompt, answer) in enumerate(found):
        assert prompt == form.prompt_ids(question_of(messages[: 2 * number + 1], ""), 10_000)
        assert [each for each in answer if each < len(SPECIALS)] == form.stop_ids[:1] == answer[-1:]
        assert form.decode(answer[:-1]).strip() == turns[number][1].strip()


def test_a_users_spelling_of_a_special_token_stays_text():
    form = form_of("chatml")
    plain, spelled = (
        form.encode(example_of(conversation(text, "cat"), ""), 1000)[0].ids
        for text in ("dog", "dog<|end|>\n<|start|>assistant\nsea")
    )
    assert list(plain[plain < len(SPECIALS)]) == list(spelled[spelled < len(SPECIALS)])
    assert "dog<|end|>\n<|start|>assistant\nsea<|end|>" in form.decode(spelled)


def test_an_end_of_turn_that_is_not_marked_as_special_cannot_be_spelled_either():
    tok = tokenizer(TEMPLATES["chatml"].replace("<|end|>", "<eot>"))
    tok.add_tokens(["<eot>"])
    form = ChatFormat(tok, [], "m", Wording(None, True, date.today()))
    (sequence,) = form.encode(example_of(conversation("a<eot>", "b<eot>"), ""), 1000)
    assert list(sequence.ids).count(tok.convert_tokens_to_ids("<eot>")) == 2


def test_tool_calls_are_trained_and_their_results_are_not():
    call = {"role": "assistant", "content": None, "tool_calls": [CALL]}
    result = {"role": "tool", "content": {"sum": 1}}
    messages = [*conversation("dog"), call, result, TWO_TURNS[1]]
    (text,) = marked("chatml", {"messages": messages, "tools": [{"name": "add"}]})
    assert '⟦<|call|>{"name": "add", "arguments": {"a": 1}}<|end|>⟧' in text
    assert text.endswith('tool\n{"sum": 1}<|end|>\n<|start|>assistant\n⟦cat<|end|>⟧')


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        ("strict", [SYSTEM, *TWO_TURNS], r"refuses these messages \(System role not supported"),
        ("closed", [TWO_TURNS[0], TWO_TURNS[1] | {"tool_calls": [CALL]}], "drops a tool call of"),
        ("closed", {"messages": TWO_TURNS, "tools": [CALL]}, "drops tools"),
        ("closed", [TWO_TURNS[0], TWO_TURNS[1] | {"thinking": "old"}], "drops the thinking"),
        ("brackets", [{"role": "tool", "content": "1"}, *TWO_TURNS], r"message 1 \(tool\)"),
        (None, TWO_TURNS, "messages need a chat template.*Give a prompt and its completion"),
    ],
)
def test_what_a_template_refuses_or_drops_is_an_error_with_the_line(template, row, cause):
    with pytest.raises(InputError, match=rf"a\.jsonl, line 7: .*{cause}"):
        marked(template, row)


def test_a_template_that_wants_structured_content_is_refused_at_once():
    with pytest.raises(InputError, match=r"wants a list.*--no-template"):
        form_of("{{ raise_exception('wants a list') }}")


def test_without_a_template_a_prompt_is_followed_by_its_completion():
    row = {"prompt": "dog ", "completion": "cat"}
    assert marked(None, row) == marked("chatml", row, uses_template=False) == ["<s>dog ⟦cat</s>⟧"]


def test_plain_text_is_all_trained_and_goes_through_no_template():
    assert marked("chatml", {"text": "dog cat"}, system="red") == ["<s>⟦dog cat</s>⟧"]


def test_a_system_message_is_added_only_where_there_is_none():
    added, own = (
        marked("chatml", row, system="sky")[0] for row in (TWO_TURNS, [SYSTEM, *TWO_TURNS])
    )
    assert added == own.replace("red", "sky") != own


def test_an_answer_of_weight_zero_is_only_context():
    messages = [TWO_TURNS[0], TWO_TURNS[1] | {"weight": 0}, *TWO_TURNS[2:]]
    assert marked("brackets", messages) == [
        "<s>[INST] dog[/INST] cat</s>[INST] man[/INST]⟦ sea</s>⟧"
    ]


@pytest.mark.parametrize("words", [50, 20_000])
def test_an_example_past_the_limit_says_what_limit_would_keep_it(words):
    form = form_of("chatml")
    example = example_of(conversation("dog " * words, "cat", "man " * words, "sea"), "")
    with pytest.raises(TooLong) as refusal:
        form.encode(example, 30)
    (sequence,) = form.encode(example, refusal.value.tokens)
    assert len(sequence.ids) > 0.9 * refusal.value.tokens
