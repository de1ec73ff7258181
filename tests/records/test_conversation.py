"""An answer is one turn, and a reply follows its own call, in whichever form they come."""

import json

import pytest
from encoders_support import SCHEMA, TOOLS, assistant, learned, system, user, written
from hypothesis import given
from hypothesis import strategies as st
from records_support import THINKER, checked

from oneshape import DataError

HULL, LEITH = {"port": "Hull"}, {"port": "Leith"}
BOTH = (("a", HULL), ("b", LEITH))


def call(identifier, arguments, name="tide"):
    return {"id": identifier, "function": {"name": name, "arguments": arguments}}


def reply(identifier, text):
    return {"role": "tool", "tool_call_id": identifier, "content": text}


def part(kind, **keys):
    return {"type": kind, **keys}


def read(*messages, **columns):
    draft = checked({"messages": [user("q"), *messages], **columns}, THINKER)
    return written(draft, THINKER), learned(draft, THINKER)


@pytest.mark.parametrize(
    "messages",
    [
        [assistant("Try 7.", channel="analysis"), assistant("No.", channel="final")],
        [assistant([part("thinking", thinking="Try 7.", signature="s")], id="m"), assistant("No.", id="m")],
        [assistant(None, reasoning_content="Try 7."), assistant("No.")],
        [assistant("N", reasoning="Try 7.", id="m"), assistant("o.", id="m")],
        [part("reasoning", id="r", summary=[part("summary_text", text="Try 7.")]), assistant("No.", type="message")],
        [part("reasoning", summary=[], content=[part("reasoning_text", text="Try 7.")]), assistant("No.")],
        [part("reasoning", summary=[], encrypted_content="x"), assistant("No.", thinking="Try 7.")],
        [assistant([part("redacted_thinking", data="x"), part("thinking", thinking="Try 7."), "No."])],
        [{"role": "model", "parts": [{"text": "Try 7.", "thought": True}, {"text": "No."}, {"thoughtSignature": "s"}]}],
        [assistant("", reasoning="Try 7.", refusal="No.")],
        [assistant([part("refusal", refusal="No.")], reasoning="Try 7.")],
    ],
)
def test_the_blocks_of_an_answer_are_one_turn(messages):
    assert read(*messages)[1] == ["<think>Try 7.</think>No.<eos>"]


def test_two_whole_answers_stay_two_turns():
    assert read(assistant("Yes.", id="m"), assistant("No.", id="n"))[1] == ["Yes.<eos>", "No.<eos>"]


def harmony(arguments):
    return assistant(json.dumps(arguments), channel="commentary", recipient="functions.tide", content_type="json")


ASKED = assistant("", tool_calls=[call(*each) for each in BOTH])
LATE = [reply("b", "LATE"), reply("a", "SOON")]


@pytest.mark.parametrize(
    "messages",
    [
        [ASKED, *LATE],
        [ASKED, *(each | {"role": "environment"} for each in LATE)],
        [ASKED, {"role": "tool", "content": "LATE"}, reply("a", "SOON")],
        [*(assistant(None, tool_calls=[call(*each)]) for each in BOTH), *LATE],
        [
            *(part("function_call", id=f"fc{i}", call_id=i, name="tide", arguments=json.dumps(x)) for i, x in BOTH),
            *(part("function_call_output", call_id=each["tool_call_id"], output=each["content"]) for each in LATE),
        ],
        [
            *(assistant([part("tool_use", id=i, name="tide", input=x)], id="m") for i, x in BOTH),
            user(
                [part("tool_result", tool_use_id=r["tool_call_id"], content=r["content"], is_error=False) for r in LATE]
            ),
        ],
        [
            {"role": "model", "parts": [{"functionCall": {"id": i, "name": "tide", "args": x}} for i, x in BOTH]},
            user([{"functionResponse": {"id": r["tool_call_id"], "response": r["content"]}} for r in LATE]),
        ],
        [assistant([{"toolUse": {"toolUseId": i, "name": "tide", "input": x}} for i, x in BOTH]), *LATE],
        [assistant([part("toolCall", id=i, name="tide", arguments=x) for i, x in BOTH]), *LATE],
        [assistant([part("tool_call", value=json.dumps(call(*each))) for each in BOTH]), *LATE],
        [harmony(HULL), harmony(LEITH), *({"role": "functions.tide", "content": text} for text in ("SOON", "LATE"))],
        [ASKED | {"tool_responses": [{"name": "tide", "response": text} for text in ("SOON", "LATE")]}],
    ],
)
def test_every_form_of_parallel_calls_is_the_same_example(messages):
    text, answers = read(*messages, assistant("Done."))
    assert (text, answers) == read(ASKED, *LATE[::-1], assistant("Done."))
    assert text.index("Hull") < text.index("Leith") < text.index("SOON") < text.index("LATE")
    assert len(answers) == 2 and "SOON" not in "".join(answers)


@pytest.mark.parametrize(
    "answer",
    [
        assistant("Low.", tool_calls=[call("a", HULL)], tool_responses=[{"name": "tide", "response": {"at": 1}}]),
        assistant([part("tool_use", id="a", name="tide", input=HULL), part("tool_result", content={"at": 1}), "Low."]),
    ],
)
def test_a_reply_inside_an_answer_has_no_loss(answer):
    assert read(answer) == read(assistant("", tool_calls=[call("a", HULL)]), reply("a", '{"at": 1}'), assistant("Low."))


@given(st.permutations(range(4)), st.sampled_from(["tool_call_id", "name"]))
def test_replies_in_any_order_follow_their_calls(order, key):
    asked = assistant("", tool_calls=[call(f"f{n}", {}, f"f{n}") for n in range(4)])
    text, _ = read(asked, *({"role": "tool", key: f"f{n}", "content": f"REPLY{n}"} for n in order), assistant("a"))
    assert sorted(range(4), key=lambda n: text.index(f"REPLY{n}")) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("messages", "columns", "error"),
    [
        ([ASKED, reply("z", "?")], {}, "reply to the call 'z'"),
        ([ASKED, LATE[0]], {}, "one to each"),
        ([ASKED, LATE[1], assistant("Wait."), LATE[0]], {}, "reply to the call 'b'"),
        ([assistant("a", id="m"), assistant("b", id="m", weight=0)], {}, "own loss marks"),
        ([user("r") | {"reasoning": "Hm."}], {}, "reasoning in a user message"),
        ([{"role": "pretrain", "content": "a"}], {}, "pretrain in a chat"),
        ([{"role": "critic", "content": "a"}], {}, "unknown role.*transform"),
        ([assistant("a", channel="secret")], {}, "'channel'"),
        ([ASKED | {"tool_responses": [{"response": "x"}] * 2}], {"loss_mask": [0, 1, 1, 1]}, "a value for each"),
    ],
)
def test_what_cannot_be_put_in_order_is_refused(messages, columns, error):
    with pytest.raises(DataError, match=error):
        read(*messages, assistant("Done."), **columns)


@pytest.mark.parametrize(
    "turns",
    [
        [{"assistant": "a", "human": "q", "system": "s"}, {"assistant": "b", "human": "r", "system": None}],
        [{"system": "s", "input": "q", "output": "a"}, {"system": "", "input": "r", "output": "b"}],
        [system("s"), ["q", "a"], ["r", "b"]],
    ],
)
def test_turns_that_hold_a_question_and_its_answer(turns):
    usual = [system("s"), user("q"), assistant("a"), user("r"), assistant("b")]
    assert written(checked({"conversation": turns})) == written(checked({"messages": usual}))


def test_a_prompt_in_json_that_only_resembles_a_turn_stays_text():
    prompt = json.dumps({"question": "q", "answer": "a"})
    assert prompt in written(checked({"prompt": prompt, "completion": "Right."}))


def test_a_flat_schema_is_wrapped():
    flat = {"type": "function", "name": "tide", "description": "High water.", "parameters": SCHEMA}
    assert read(assistant("a"), tools=[flat]) == read(assistant("a"), tools=TOOLS)


def test_a_key_that_is_left_out_is_not_read():
    record = {"messages": [user("q"), assistant("a", thinking="Hm.", weight=0)]}
    assert learned(checked(record, columns={"messages.thinking": None, "messages.weight": None})) == ["a<eos>"]
