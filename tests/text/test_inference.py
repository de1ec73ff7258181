"""Every answer is trained once, after the tokens of its own generation prompt. transformers is the oracle."""

import datetime
import functools
import re

import pytest
from encoders_support import TOOLS, assistant, calls, encode_all, reply, system, tokenizer_of, user
from hypothesis import given, settings
from hypothesis import strategies as st
from template_support import tokenizer_for

from oneshape import DataError
from oneshape.config.text import EncodeOptions
from oneshape.records.conversation import Conversation
from oneshape.text.chat import ChatFormat
from oneshape.text.codec import make_codec
from oneshape.text.spelled import SpelledTokens
from oneshape.text.template import Template

TALK = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
LOOP = "{% for m in messages %}{{ m.role }}:\n"
END = "{{ eos_token }}\n{% endfor %}{{ 'assistant:\n' if add_generation_prompt }}"


def thinking(messages):
    return [
        each | {"reasoning_content": f"R{at}."} if each["role"] == "assistant" else each
        for at, each in enumerate(messages)
    ]


class Trainer:
    def __init__(self, tokenizer, **options):
        self.tokenizer, codec = tokenizer, make_codec(tokenizer)
        options = EncodeOptions(template_date=datetime.date.today().isoformat(), **options)
        self.format = ChatFormat(tokenizer.chat_template, tokenizer.special_tokens_map, options, codec)
        self.spelled = SpelledTokens(tokenizer, codec)

    def sequences(self, messages, tools=(), **variables):
        return self.format.sequences(Conversation(messages, list(tools), variables))

    def turns(self, messages, tools=(), **variables):
        """The ids before each run of tokens with a loss, and the text of that run."""
        encoded = self.spelled.encode_spans(self.sequences(messages, tools, **variables))
        return [(ids[:a].tolist(), self.tokenizer.decode(ids[a:b])) for ids, ranges in encoded for a, b in ranges]

    def answers(self, messages, tools=(), **variables):
        return [answer for _, answer in self.turns(messages, tools, **variables)]


@functools.cache
def trainer_for(name, **options):
    return Trainer(tokenizer_for(name), **options)


def with_source(source, **options):
    return Trainer(tokenizer_of("bytes", chat_template=source), **options)


@st.composite
def chats(draw, reasons):
    messages = [system("S")] * draw(st.booleans())
    for steps in draw(st.lists(st.integers(0, 2), min_size=1, max_size=3)):
        messages.append(user(f"Q{len(messages)}."))
        for _ in range(steps):
            messages += [calls(f"A{len(messages)}."), reply(f"Q{len(messages)}.")]
        messages.append(assistant(f"{draw(st.sampled_from(['', ' ', chr(10), 'No ']))}A{len(messages)}."))
    messages = [
        own if reasons and draw(st.booleans()) else bare for own, bare in zip(thinking(messages), messages, strict=True)
    ]
    return messages + [user("Q")] * draw(st.booleans())


@pytest.mark.parametrize(
    ("name", "reasons", "variables"),
    [
        *((name, True, {}) for name in ("qwen3", "qwen3_5_think", "gptoss", "glm4moe", "glm5", "nemotron_3_nano")),
        *((name, False, {"enable_thinking": False}) for name in ("qwen3", "glm4moe", "gemma4_v10")),
        *((name, False, {}) for name in ("qwen2_5", "llama3_1", "olmo3_instruct", "mistral_large_4")),
        ("gemma4", True, {"enable_thinking": True}),
    ],
)
@settings(max_examples=12, derandomize=True)
@given(data=st.data())
def test_each_answer_follows_its_own_prompt_once(name, reasons, variables, data):
    trainer, messages = trainer_for(name), data.draw(chats(reasons))
    found = trainer.turns(messages, TOOLS, **variables)
    turns = {int(re.search(r"A(\d+)\.", turn[1])[1]): turn for turn in found}
    assert len(found) == len(turns)
    assert sorted(turns) == [at for at, each in enumerate(messages) if each["role"] == "assistant"]
    # gpt-oss reads another key, which only newer versions of transformers fill in by themselves.
    served = [
        each | {"thinking": each["reasoning_content"]} if name == "gptoss" and "reasoning_content" in each else each
        for each in messages
    ]
    for at, (before, answer) in turns.items():
        prompt = trainer.tokenizer.apply_chat_template(served[:at], TOOLS, add_generation_prompt=True, **variables)
        assert before == prompt["input_ids"]
        assert messages[at].get("reasoning_content", "") in answer and "Q" not in answer
        assert re.search(r"(\|>|</s>|<\|tool_response>)$", answer), "no stop token"


@pytest.mark.parametrize(
    ("name", "reasons", "variables", "held"),
    [
        ("qwen2_5", False, {}, [0]),
        ("qwen3", False, {}, [0]),
        # The call and the answer to its reply belong to one question, within which Qwen3 keeps the reasoning.
        ("qwen3", True, {}, [4, 0]),
        ("qwen3", False, {"enable_thinking": False}, [2, 4, 0]),
        # Only the last answer ends with the token at which generation stops.
        ("gptoss", False, {}, [4, 0]),
    ],
)
def test_a_chat_becomes_as_few_sequences_as_it_needs(name, reasons, variables, held):
    messages = [user("Q1"), calls("Hull"), reply("noon"), *TALK[1:]]
    messages = thinking(messages) if reasons else messages
    assert [each.messages for each in trainer_for(name).sequences(messages, TOOLS, **variables)] == held
    (whole,) = trainer_for(name, split_chats=False).sequences(messages, TOOLS, **variables)
    assert whole.text == tokenizer_for(name).apply_chat_template(messages, TOOLS, tokenize=False, **variables)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (assistant("<think>\nwhy\n</think>\n\nA"), "why\n</think>\n\nA"),
        (assistant("why</think>A"), "why</think>A"),
        (assistant("A", reasoning_content="why"), "why\n</think>\n\nA"),
        (assistant("A"), "</think>\n\nA"),
    ],
)
@pytest.mark.parametrize("name", ["deepseek_r1_distill", "olmo3_think"])
def test_a_prompt_that_opens_the_reasoning_is_continued(name, answer, expected):
    trainer, messages = trainer_for(name), [user("Q"), answer] * 2
    for at, (before, words) in zip((1, 3), trainer.turns(messages), strict=True):
        assert before == trainer.tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True)["input_ids"]
        assert re.fullmatch(rf"\n?{expected}<[^<]+>", words)


def test_reasoning_switches_thinking_on_unless_the_user_has_switched_it_off():
    trainer, messages = trainer_for("qwen3_5_nothink"), thinking(TALK[:2])
    assert trainer.answers(messages) == ["R1.\n</think>\n\nA1<|im_end|>"]
    with pytest.raises(DataError, match=r"reasoning 'R1.'.*thinking switched off"):
        trainer.answers(messages, enable_thinking=False)
    lenient = trainer_for("qwen3_5_nothink", allow_unrendered=True)
    assert lenient.answers(messages, enable_thinking=False) == ["A1<|im_end|>"]


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "mistral_large_4", "qwen3"])
def test_reasoning_in_the_content_goes_where_the_template_has_reasoning(name):
    inline = trainer_for(name).turns([user("Q1"), assistant("<think>\nR1.\n</think>\n\nA1")])
    assert inline == trainer_for(name).turns(thinking(TALK[:2])) and "R1." in inline[0][1]


@pytest.mark.parametrize(
    "written",
    [
        "{{ '[' ~ m.reasoning ~ ']' if m.reasoning }}{{ m.content }}",
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ '[' ~ p.thinking ~ ']' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}",
    ],
)
def test_reasoning_reaches_a_template_in_the_form_that_it_reads(written):
    assert with_source(LOOP + written + END).answers(thinking(TALK)) == ["[R1.]A1<eos>", "[R3.]A2<eos>"]


def test_a_rewrite_that_no_trial_shows_is_still_found():
    trainer = with_source(LOOP + "{{ m.content if loop.last else m.content.split('[/muse]')[-1] }}" + END)
    messages = [user("Q1"), assistant("hm[/muse]A1"), *TALK[2:]]
    assert trainer.answers(messages) == ["hm[/muse]A1<eos>", "A2<eos>"]
    assert (len(trainer.sequences(messages)), len(trainer.sequences(TALK))) == (2, 1)


def test_tools_that_move_to_the_last_question_split_a_chat():
    last = "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
    trainer = with_source(last + LOOP + "{{ tools | tojson if tools and m == last }}{{ m.content }}" + END)
    texts = [each.text for each in trainer.sequences(TALK, TOOLS)]
    assert [re.findall(r"High water|[QA]\d", text) for text in texts] == [
        ["High water", "Q1", "A1"],
        ["Q1", "A1", "High water", "Q2", "A2"],
    ]
    assert len(trainer.sequences(TALK)) == 1


def test_marks_and_loss_on_choose_the_answers_and_keep_their_weights():
    messages = thinking([*TALK, user("Q3"), assistant("A3")])
    messages[1] |= {"weight": 0}
    messages[3] |= {"weight": 0.5}
    assert [(each.messages, each.weights) for each in trainer_for("qwen3").sequences(messages)] == [
        (4, (0.5,)),
        (0, ()),
    ]
    assert trainer_for("qwen3", loss_on="last").answers(messages) == ["<think>\nR5.\n</think>\n\nA3<|im_end|>"]


@pytest.mark.parametrize("more", [[], [user("Q3")]])
def test_a_loss_on_all_tokens_covers_each_message_once(more):
    messages = thinking(TALK) + more
    learned = "".join(trainer_for("qwen3", loss_on="all").answers(messages))
    assert re.findall(r"[QAR]\d", learned) == ["Q1", "R1", "A1", "Q2", "R3", "A2"] + ["Q3"] * len(more)


def test_a_greeting_before_any_question_is_learned():
    assert trainer_for("gptoss").answers([assistant("A0"), *TALK[:2]])[0].endswith("A0<|end|>")
    assert "A0" in trainer_for("qwen3_5_think").answers([system("S"), assistant("A0"), *TALK[:2]])[0]


def test_every_answer_ends_with_eos_under_a_template_that_has_no_stop():
    source = "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n\n{% endfor %}"
    source += "{{ '### assistant:\n' if add_generation_prompt }}"
    assert with_source(source).answers(TALK) == ["A1\n\n<eos>", "A2\n\n<eos>"]
    assert with_source(source, split_chats=False).answers(TALK) == ["A1\n\n", "A2\n\n<eos>"]
    assert with_source(source, split_chats=False, allow_unrendered=True).answers(TALK) == ["A1\n\n", "A2\n\n"]


def test_no_token_reaches_across_the_end_of_a_prompt(smollm):
    messages = [user("a"), assistant("\n\n\nb"), user("c"), assistant("d")]
    prompts = [smollm.apply_chat_template(messages[:at], add_generation_prompt=True)["input_ids"] for at in (1, 3)]
    assert Trainer(smollm).turns(messages) == list(zip(prompts, ["\n\n\nb<|im_end|>", "d<|im_end|>"], strict=True))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_a_long_chat_is_rendered_twice_if_the_template_only_appends(name, monkeypatch):
    trainer, render, rendered = trainer_for(name), Template.render, []
    messages = [user("Q1"), *[calls("Hull"), reply("noon")] * 3, *TALK[1:]]
    trainer.sequences(messages * 2, TOOLS)
    monkeypatch.setattr(Template, "render", lambda *given, **keys: rendered.append(1) or render(*given, **keys))
    (whole,) = trainer.sequences(messages * 20, TOOLS)
    assert (len(whole.spans), len(rendered)) == (100, 2)


def test_a_reply_inside_the_answers_turn_has_no_loss():
    body = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
    body += "{% for r in m.tool_responses or [] %}<reply>{{ r.name }}{{ r.response | tojson }}</reply>{% endfor %}"
    trainer = with_source(LOOP + body + "{{ m.content }}" + END)
    messages = [user("Q1"), calls("Hull"), reply('{"at": "noon"}') | {"response": {"at": "noon"}}, assistant("A1")]
    (whole,) = trainer.sequences(messages)
    assert '</call><reply>tide{"at": "noon"}</reply>' in whole.text
    assert trainer.answers(messages) == ['<call>{"name": "tide", "arguments": {"port": "Hull"}}</call>', "A1<eos>"]
    native = calls("Hull") | {"tool_responses": [{"name": "tide", "response": {"at": "noon"}}], "content": "A1"}
    (whole,) = trainer_for("gemma4").sequences(messages, TOOLS)
    assert whole.text == tokenizer_for("gemma4").apply_chat_template([user("Q1"), native], TOOLS, tokenize=False)
    assert "noon" not in str(trainer_for("gemma4").answers(messages, TOOLS))


def test_documents_reach_a_template_that_writes_them():
    documents = [{"title": "Rules", "text": "The porter keeps the key."}]
    trainer = with_source("{% for d in documents or [] %}[{{ d.text }}]{% endfor %}" + LOOP + "{{ m.content }}" + END)
    assert trainer.sequences(TALK, documents=documents)[0].text.startswith("[The porter keeps the key.]user")
    assert trainer.sequences(TALK)[0].text.startswith("user")
    with pytest.raises(DataError, match="leaves out the document 'The porter"):
        trainer_for("qwen2_5").sequences(TALK, documents=documents)


CALLED = (
    "{% for c in m.tool_calls or [] %}{% set f = c.function %}{{ f.name }}({{ f.arguments.x or f.arguments.port }})"
)
CALLED += "{% endfor %}"
PARTS = [{"type": "text", "text": "first"}, {"type": "text", "text": "second"}]


@pytest.mark.parametrize(
    ("source", "messages", "lost"),
    [
        (
            LOOP + CALLED + "{{ m.content }}" + END,
            [user("Q"), calls("a", "b"), reply("noon", 1), assistant("A")],
            "unanswered call",
        ),
        (
            LOOP + CALLED + "{{ m.content }}" + END,
            [user("Q"), assistant("", tool_calls=[{"function": {"name": "f", "arguments": {"y": "Hull"}}}])],
            "the argument 'Hull'",
        ),
        (
            LOOP
            + CALLED
            + "{{ messages[{2: 3, 3: 2}.get(loop.index0, loop.index0) if loop.length > 3 else loop.index0].content }}"
            + END,
            [user("Q"), calls("a", "b"), reply("noon"), reply("dusk", 1), assistant("A")],
            "the order of the replies",
        ),
        (
            LOOP + "{{ m.content if m.content is string else m.content[:2] | join('', 'text') }}" + END,
            [user([*PARTS, {"type": "text", "text": "third"}]), assistant("A")],
            "the user message 'third'",
        ),
    ],
)
def test_what_does_not_come_through_is_an_error(source, messages, lost):
    with pytest.raises(DataError, match=f"leaves out .*{lost}"):
        with_source(source).sequences(messages)


def test_a_template_may_take_a_switch_out_of_a_message():
    trainer = with_source(LOOP + "{{ m.content.replace('/no_think', '') }}" + END)
    assert trainer.answers([system("Be /no_think brief."), *TALK]) == ["A1<eos>", "A2<eos>"]


def test_a_mark_that_asks_for_a_loss_on_a_question_is_an_error():
    with pytest.raises(DataError, match=r"user message that is marked.*loss_on: all"):
        trainer_for("qwen2_5").sequences([user("Q") | {"weight": 1}, assistant("A")])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe"])
@pytest.mark.parametrize("thought", ["", "<think>Hm.</think>"])
@pytest.mark.parametrize("words", ["Write <think> and then </think> so.", "The tag `</think>` ends it."])
def test_an_answer_that_quotes_the_tags_of_reasoning_stays_whole(name, thought, words):
    (answer,) = trainer_for(name).answers([user("Q"), assistant(thought + words)])
    reasoning, rest = answer.split("</think>", 1)
    assert reasoning.strip().removeprefix("<think>").strip() == "Hm." * bool(thought)
    assert re.fullmatch(rf"\s*{re.escape(words)}<\|\w+\|>", rest)


def test_prose_in_a_variable_that_the_template_lacks_is_an_error():
    assert len(trainer_for("qwen3").sequences(TALK, custom_instructions="", python_tools=[])) == 1
    with pytest.raises(DataError, match="custom_instructions"):
        trainer_for("qwen3").sequences(TALK, custom_instructions="Always answer in verse.")


def test_a_chat_with_a_label_is_never_split():
    record, family = {"messages": thinking(TALK)}, {"example_fields": ["reward"], "max_segments": 2}
    assert len(encode_all(record, tokenizer_for("qwen3"), family, loss_on="last")) == 1
    with pytest.raises(DataError, match="example_fields is one sequence"):
        encode_all(record, tokenizer_for("qwen3"), family)
