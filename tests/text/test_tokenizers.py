import json
import pickle
import subprocess
import sys

import pytest
import tokenizers
from encoders_support import BYTES, assistant, encode, encoder_of, learned, tokenizer_of, user, written
from transformers import ByT5Tokenizer, CTRLTokenizer, PreTrainedTokenizerFast

from oneshape import ConfigError, DataError
from oneshape.text.tokenizer import token_options

CHAT = {"messages": [user("a"), assistant("b")]}
WORDS = ["<s>", "</s>", "<unk>", "a", "b", "c"]


def small(framing="<s> $A", words=WORDS, **roles):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.TemplateProcessing(framing, special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, **(roles or {"bos_token": "<s>", "eos_token": "</s>"}))


def ids_of(text, tokenizer, **options):
    return encode({"text": text}, tokenizer, **options).columns["input_ids"].tolist()


@pytest.mark.parametrize("framing", ["<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize("text", ["a b", "<s>a b", "a b</s>", "a b</s> \n", "<s><s>a b</s></s>"])
def test_a_document_has_one_bos_and_one_eos(framing, text):
    assert ids_of(text, small(framing)) == [0, 3, 4, 1]


def test_add_bos_and_wrap_mode(gpt2):
    assert ids_of("a", gpt2) == [64, 50256]
    assert ids_of("a", gpt2, add_bos=True) == [50256, 64, 50256]
    assert ids_of("a", small(), add_bos=False) == [3, 1]
    assert ids_of("a", small(), collator={"wrap": True, "bos_id": 0, "eos_id": 1}) == [3, 1]


def test_cls_sep_and_eos_stand_in_and_the_vocabulary_never_grows():
    bert = small("<s> $A </s>", cls_token="<s>", sep_token="</s>")
    assert token_options(bert) == {"bos_id": 0, "eos_id": 1, "pad_id": 1}
    assert ids_of("a", bert) == [0, 3, 1]
    bare = small("$A", unk_token="<unk>")
    with pytest.raises(ConfigError, match=r"no EOS.*tokenizer\.eos_token"):
        ids_of("a", bare)
    assert ids_of("a", tokenizer_of(bare, eos_token="</s>")) == [3, 1]
    assert bare.eos_token is None
    with pytest.raises(ConfigError, match="not in the vocabulary"):
        tokenizer_of(bare, pad_token="[PAD]")


def test_truncation_and_padding_of_the_tokenizer_change_nothing(tmp_path):
    tokenizer = small(bos_token="<s>", eos_token="</s>", pad_token="</s>")
    before = encoder_of(tokenizer)
    tokenizer("a", truncation=True, max_length=3, padding="max_length")
    tokenizer.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    loaded = tokenizer_of(str(tmp_path / "tokenizer.json"), bos_token="<s>", eos_token="</s>")
    assert loaded.backend_tokenizer.truncation and encoder_of(tokenizer).identity == before.identity
    for encoder in (before, encoder_of(tokenizer), encoder_of(loaded)):
        results = encoder.encode([{"text": "a b c a b c"}, {"text": "a"}], "")
        assert [len(result.columns["input_ids"]) for result in results] == [8, 3]


def test_all_that_changes_the_ids_changes_the_identity():
    variants = [
        small(),
        small("$A"),
        small(words=[*WORDS[:3], "b", "a", "c"]),
        small(bos_token="<s>", eos_token="</s>", split_special_tokens=True),
        tokenizer_of(small(), eos_token="c"),
        tokenizer_of(small(), chat_template="plain"),
        tokenizer_of(small(), chat_template="{{ messages }}"),
        BYTES,
        tokenizer_of("text8"),
    ]
    identities = [json.dumps(encoder_of(tokenizer).identity) for tokenizer in variants]
    assert len(set(identities)) == len(variants)
    assert json.dumps(encoder_of(small()).identity) == identities[0]
    assert len({encode({"text": "a b"}, tokenizer).key for tokenizer in variants}) == 1


def test_a_tokenizer_with_no_fast_backend(tmp_path):
    tokenizer = tokenizer_of(ByT5Tokenizer(), chat_template="plain")
    assert ids_of("é", tokenizer) == tokenizer("é")["input_ids"]
    assert learned(encode({"messages": CHAT["messages"] * 2}, tokenizer), tokenizer) == ["b</s>", "b</s>"]

    def identity(folder, merges):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "vocab.json").write_text(json.dumps({"<unk>": 0, "a": 1, "b": 2, "ab": 3}))
        (tmp_path / folder / "merges.txt").write_text(f"#version: 0.2\n{merges}")
        return encoder_of(CTRLTokenizer(*(str(tmp_path / folder / f) for f in ("vocab.json", "merges.txt")))).identity

    assert identity("here", "a b</w>\n") == identity("there", "a b</w>\n") != identity("other", "b a</w>\n")


def test_workers_need_neither_transformers_nor_torch(smollm):
    script = (
        "import pickle, sys; encoder, record = pickle.load(sys.stdin.buffer);"
        "labels = encoder.encode([record], '')[0].columns['labels'];"
        "print(labels.tolist(), {'transformers', 'torch'} & set(sys.modules))"
    )
    encoder = encoder_of(smollm)
    expected = encoder.encode([CHAT], "")[0].columns["labels"].tolist()
    run = subprocess.run([sys.executable, "-c", script], input=pickle.dumps((encoder, CHAT)), capture_output=True)
    assert run.stdout.decode().strip() == f"{expected} set()", run.stderr


def test_a_token_that_merges_across_the_prompts_end_moves_the_boundary_of_both_sides(gpt2):
    encoded = encode({"prompt": "It is a cat", "chosen": "s", "rejected": " too"}, gpt2, {"name": "preference"})
    sides = [learned(encoded, gpt2, side) for side in ("chosen_", "rejected_")]
    assert sides == [[" cats<|endoftext|>"], [" cat too<|endoftext|>"]]


def test_bytes_and_text8():
    assert ids_of("é<eos>", BYTES) == [*"é<eos>".encode(), 257]
    assert (len(BYTES), BYTES.bos_token_id, BYTES.eos_token_id, BYTES.pad_token_id) == (259, 256, 257, 258)
    assert BYTES.decode([256, *BYTES.encode("\0é"), 257, 258], skip_special_tokens=True) == "\0é"
    text8 = tokenizer_of("text8")
    assert ids_of("Az é1", text8) == [8, 33, 34, 7, 7, 3]
    assert (len(text8), token_options(text8)) == (35, {"bos_id": 2, "eos_id": 3, "pad_id": 5})
    assert text8.decode(range(10)) == "[CLS][SEP][BOS][EOS][MASK][PAD][RESERVED][UNK]ab"
    assert learned(encode(CHAT, text8), text8) == ["b[EOS]"]


def test_a_chat_template_from_a_file_or_by_name(tmp_path, gpt2):
    with pytest.raises(ConfigError, match=r"no chat template.*plain"):
        encode(CHAT, gpt2)
    (tmp_path / "own.jinja").write_text("{% for m in messages %}### {{ m.role }}: {{ m.content }}\n\n{% endfor %}")
    own = tokenizer_of("bytes", chat_template=str(tmp_path / "own.jinja"))
    assert learned(encode(CHAT, own)) == [" b\n\n<eos>"]
    several = small()
    several.chat_template = {"default": "a {{ messages[0].content }}", "other": "c {{ messages[0].content }}"}
    prompt = {"messages": [user("b")]}
    assert written(encode(prompt, several, generation_prompt=True), several) == "a b"
    assert (
        written(encode(prompt, tokenizer_of(several, chat_template="other"), generation_prompt=True), several) == "c b"
    )
    with pytest.raises(ConfigError, match="cannot read"):
        tokenizer_of("bytes", chat_template="absent.jinja")
    with pytest.raises(ConfigError, match="not valid Jinja"):
        encode(CHAT, tokenizer_of("bytes", chat_template="{% for %}"))


def test_a_tokenizer_that_escapes_control_tokens_is_not_silently_overruled():
    tokenizer = tokenizer_of(small(eos_token="</s>", sanitize_control_tokens=True), chat_template="plain")
    with pytest.raises(DataError, match="sanitize_control_tokens"):
        encode({"messages": [user("</s>"), assistant("b")]}, tokenizer, special_tokens="token")


def test_a_tokenizers_own_code_does_not_run_unasked(tmp_path):
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(ConfigError, match="trust_remote_code: true"):
        tokenizer_of(str(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("name", "message"), [("./absent", "there is no"), (5, "expected a name")])
def test_a_tokenizer_that_is_not_there(name, message):
    with pytest.raises(ConfigError, match=message):
        tokenizer_of(name)


@pytest.mark.parametrize("name", ["bytes", "text8"])
@pytest.mark.parametrize("words", ["plain", "\u0130 \u4e16"])
def test_a_built_in_tokenizer_finds_the_ids_of_each_span(name, words):
    tokenizer = tokenizer_of(name)
    ids, ranges = tokenizer.with_ranges(f"{words} one {words}", [(0, len(words)), (len(words) + 1, len(words) + 4)])
    assert [ids[start:stop].tolist() for start, stop in ranges] == [tokenizer.encode(words), tokenizer.encode("one")]
