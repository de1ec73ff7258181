"""The hash that keeps all answers to one prompt on one side of a holdout."""

import numpy as np
from encoders_support import assistant, encode, system, user
from hypothesis import given
from hypothesis import strategies as st
from media_support import audio_bytes, chat, image_bytes, noise, processor, tone, write

from oneshape.assemble import Assembler
from oneshape.config import load_config

WORDS = st.text("abc ", min_size=1, max_size=12).filter(str.strip)
PAIRS = {"name": "preference"}


def groups(folder, records, files=None, source=None, **keys):
    """For each example, the first that has its prompt."""
    path = write(folder, records, files)
    config = load_config({"sources": [{"path": str(path), **(source or {})}], "batch_size": 1, **keys})
    prompts = Assembler(config).table(config.sources[0]).store.all_numbers("prompt").tolist()
    return [prompts.index(each) for each in prompts]


@given(WORDS, WORDS, WORDS)
def test_a_prompt_has_one_hash_in_every_form_and_with_any_answer(prompt, answer, other):
    drafts = [
        encode({"prompt": prompt, "completion": answer}),
        encode({"prompt": prompt, "completion": other}, as_chat=False),
        encode({"instruction": prompt, "output": other}),
        encode({"prompt": prompt}, generation_prompt=True),
        encode({"messages": [user(prompt), assistant(answer), user(other), assistant(other)]}),
        encode({"prompt": [user(prompt)], "chosen": answer, "rejected": other}, collator=PAIRS),
        encode({"prompt": prompt, "chosen": other, "rejected": answer}, collator=PAIRS),
    ]
    assert len({draft.prompt for draft in drafts}) == 1 and drafts[0].prompt
    assert encode({"prompt": prompt + "d", "completion": answer}).prompt != drafts[0].prompt


def test_what_all_chats_begin_with_does_not_make_them_one_prompt():
    for opening in ([system("s"), assistant("Welcome!")], [user("1+1?"), assistant("2", weight=0)]):
        first, second = (encode({"messages": [*opening, user(ask), assistant("a")]}).prompt for ask in "qr")
        assert first != second
    assert len({encode({"messages": [system("Write a poem."), assistant(poem)]}).prompt for poem in "ab"}) == 1


def test_token_ids_go_by_those_before_the_first_loss_and_documents_by_all(tmp_path):
    ids = [[1, 2, 3], [1, 2, 4, 5], [1, 6, 3]]
    records = [{"input_ids": each, "labels": [-100, -100, *each[2:]]} for each in ids]
    records += [{"input_ids": each, "labels": [-100, *each[1:]]} for each in ids]
    records += [{"text": text} for text in "aab"]
    assert groups(tmp_path, records, tokenizer="bytes", collator={"length": 8}) == [0, 0, 2, 3, 4, 5, 6, 6, 8]


def test_a_prompt_includes_its_media_and_no_later_media(tmp_path):
    files = {f"{seed}.png": image_bytes(noise(28, 28, seed=seed)) for seed in range(2)}
    records = [
        chat("<image>what?", "a", images=["0.png"]),
        {"question": "<image>what?", "answer": "b", "image": "0.png"},
        chat("<image>what?", "c", "<image>", "d", images=["0.png", "1.png"]),
        chat("<image>what?", "a", images=["1.png"]),
        chat("<image>who?", "a", images=["0.png"]),
        *({"text": f"<image>{caption}", "image": "0.png"} for caption in "ab"),
    ]
    found = groups(tmp_path, records, files, processor=processor("qwen2vl"), collator={"name": "qwen2vl", "length": 99})
    assert found == [0, 0, 0, 3, 4, 5, 5]


def test_speech_goes_by_its_sound_and_a_clip_by_its_caption(tmp_path):
    files = {f"{n}.wav": audio_bytes(tone(0.1, pitch=200 + n)) for n in range(2)}
    files |= {f"{n}.png": image_bytes(noise(16, 16, seed=n)) for n in range(2)}
    cases = [(0, "a"), (0, "b"), (1, "a")]
    speech = [{"audio": f"{n}.wav", "text": text, "language": "en"} for n, text in cases]
    assert groups(tmp_path, speech, files, processor=processor("whisper"), collator={"name": "whisper"}) == [0, 0, 2]
    slot = {"name": "open_sora_plan", "max_frames": 1, "max_height": 16, "max_width": 16, "prompt_length": 4}
    clips = [{"image": f"{n}.png", "caption": text} for n, text in cases]
    assert groups(tmp_path, clips, files, tokenizer="bytes", collator=slot) == [0, 1, 0]


def test_a_processed_example_goes_by_its_ids_before_the_loss_and_its_pixels(tmp_path):
    def record(answer, pixel):
        ids = {"input_ids": [1, 9, *answer], "labels": [-100, -100, *answer]}
        return ids | {"pixel_values": np.full((1, 3, 2, 2), pixel).tolist()}

    collator = {"name": "supervised", "length": 8, "image_size": 2, "image_token_id": 9, "max_tiles": 1}
    records = [record([3], 0.5), record([4, 5], 0.5), record([3], 0.25)]
    assert groups(tmp_path, records, collator=collator | {"image_seq_length": 1}) == [0, 0, 2]
