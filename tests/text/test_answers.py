"""The loss covers the reasoning and the stop token of every answer, and nothing of the next header."""

import re

import pytest
import tokenizers
from encoders_support import TOOLS, assistant, calls, encode, learned, reply, system, tokenizer_of, user
from template_support import STOCK, TEMPLATES, format_of
from transformers import PreTrainedTokenizerFast

from oneshape import ConfigError, DataError
from oneshape.config.text import EncodeOptions
from oneshape.records.conversation import Conversation
from oneshape.text.chat import ChatFormat
from oneshape.text.template import Template

TALK = [user("Q1"), assistant("A1"), user(" Q2\n"), assistant("A2")]
TOOL_USE = [user("Q1"), calls("A1"), reply("Q2"), assistant("A2")]
CALLS = "{% for c in m.tool_calls or [] %}<run>{{ c.function | tojson }}{% endfor %}"
CALL = '<run>{"name": "tide", "arguments": {"port": "A1"}}'


def looped(turn, prompt="<assistant>", end=""):
    return "{% for m in messages %}" + turn + "{% endfor %}" + end + "{{ '" + prompt + "' if add_generation_prompt }}"


def answers(chats, messages, tools=(), notes=None):
    found = chats.sequences(Conversation(messages, list(tools), {}), 0, notes)
    return [each.text[start:stop] for each in found for start, stop in each.spans]


@pytest.mark.parametrize("path", STOCK, ids=lambda path: path.stem)
def test_every_stock_template_with_and_without_tools(path):
    chats = format_of(path.read_text())
    for messages, tools in ((TALK, []), (TALK, TOOLS), (TOOL_USE, TOOLS)):
        found = answers(chats, messages, tools)
        assert re.findall(r"[QA]\d", "|".join(found)) == ["A1", "A2"]
        assert all(re.search(r"A\d.*[<\[].+[>\]]\s*$", answer, re.DOTALL) for answer in found), "no stop token"
    # A key that no template reads takes a chat off the short way.
    assert answers(chats, [message | {"zq": 1} for message in TALK]) == answers(chats, TALK)


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (looped("<{{ m.role }}>{{ m.content }}"), TALK, ["A1<user>", "A2<user>"]),
        (looped("<{{ m.role }}>{{ m.content }}" + CALLS), TOOL_USE[:2], [CALL + "<tool>"]),
        (
            looped("<{{ m.role }}>{{ m.content }}{{ '\n<end>' if not (loop.last and m.role == 'assistant') }}"),
            TALK,
            ["A1\n<end>", "A2\n<end>"],
        ),
        (looped("[|{{ m.role }}|]{{ m.content }}[|end|]\n", "[|assistant|]"), TALK, ["A1[|end|]", "A2[|end|]"]),
        # It always ends with a header of its own.
        (looped("<turn><{{ m.role }}>{{ m.content }}<end>", "", "<turn><assistant>"), TALK, ["A1<end>", "A2<end>"]),
        (
            looped(
                "{% if m.thinking %}<assistant><muse>{{ m.thinking }}<end>{% endif %}"
                "<{{ m.role }}><say>{{ m.content }}<end>",
                "<assistant><say>",
            ),
            [*TALK[:3], assistant("A2", reasoning_content="R")],
            ["A1<end>", "<muse>R<end><assistant><say>A2<end>"],
        ),
        (
            looped(
                "{% if m.role == 'assistant' %}{{ m.content }}" + CALLS + "</s>{% else %}[ASK]{{ m.content }}"
                "{{ ' id=' ~ m.tool_call_id[-5:] if m.tool_call_id }}[/ASK]{% endif %}",
                "",
            ),
            TOOL_USE,
            [CALL + "</s>", "A2</s>"],
        ),
        # It fails without tools.
        (
            "{{ tools | length }}{{ tools | tojson }}" + looped("<{{ m.role }}>{{ m.content }}" + CALLS + "<end>"),
            TOOL_USE,
            [CALL + "<end>", "A2<end>"],
        ),
    ],
)
def test_shapes_of_stock_templates(source, messages, expected):
    assert answers(format_of(source), messages, TOOLS if "tools" in source else []) == expected


def test_a_template_with_no_stop_token_needs_an_eos():
    with pytest.raises(ConfigError, match="would not learn to stop"):
        answers(ChatFormat(looped("{{ m.role }}: {{ m.content }}\n\n", "assistant:"), {}, EncodeOptions()), TALK)


@pytest.mark.parametrize("loss_on", ["answers", "last", "all"])
def test_a_whole_chat_must_have_the_reasoning_of_its_last_answer(loss_on):
    source, messages = (
        (TEMPLATES / "deepseek_r1_distill.jinja").read_text(),
        [user("Q"), assistant("<think>why</think>A")],
    )
    with pytest.raises(DataError, match="leaves out the reasoning 'why'"):
        answers(format_of(source, split_chats=False, loss_on=loss_on), messages)
    assert answers(format_of(source, split_chats=False, allow_unrendered=True, loss_on=loss_on), messages)


def test_plain_ends_answers_with_sep_where_there_is_no_eos():
    words = ["[UNK]", "[CLS]", "[SEP]", "user", "assistant", ":", "Q1", "Q2", "A1", "A2"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    bert = PreTrainedTokenizerFast(tokenizer_object=backend, cls_token="[CLS]", sep_token="[SEP]")
    tokenizer = tokenizer_of(bert, chat_template="plain")
    assert learned(encode({"messages": TALK}, tokenizer), tokenizer) == ["A1 [SEP]", "A2 [SEP]"]


def test_a_plain_chat_is_rendered_once(monkeypatch):
    chats, render, rendered = format_of((TEMPLATES / "qwen2_5.jinja").read_text()), Template.render, []
    answers(chats, [system("S"), *TALK])
    monkeypatch.setattr(Template, "render", lambda *given, **keys: rendered.append(1) or render(*given, **keys))
    assert answers(chats, [system("Other"), *TALK]) == ["A1<|im_end|>", "A2<|im_end|>"]
    assert len(rendered) == 1
