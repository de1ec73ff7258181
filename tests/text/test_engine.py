"""The fast engine and the tokenizers from model files, against tokenizers, sentencepiece and tiktoken themselves."""

import argparse
import base64
import inspect
import json
import pickle
import random
import string
import sys
import unicodedata

import numpy as np
import pytest
import sentencepiece
import tiktoken
import tokenizers
from encoders_support import assistant, encode, learned, tokenizer_of, user
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from store_support import files_in, jsonl, load, small_shards  # noqa: F401
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from oneshape import ConfigError, DataError, Pipeline
from oneshape.prepare import stores
from oneshape.text import engine, pieces, ranges
from oneshape.text.codec import Rendered, make_codec
from oneshape.text.model_files import LLAMA3_PATTERN, sentencepiece_as_json

SOURCE = inspect.getsource(argparse)
GLUE = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "'s",
    "'LL",
    "a",
    "The",
    "12",
    ".",
    "\u0301",
    "\u0323",
    "▁",
    "\xa0",
    "<s>",
    "<b>",
]
TEXTS = st.lists(st.sampled_from([*GLUE, "<|endoftext|>"]) | st.text(max_size=4), max_size=12).map("".join)


def write_tiktoken(path, gpt2, count=50256):
    letters = {letter: byte for byte, letter in bytes_to_unicode().items()}
    words = [bytes(map(letters.get, word)) for word in gpt2.convert_ids_to_tokens(range(50256))]
    words += [b"\xff\xff" + number.to_bytes(3) for number in range(count - len(words))]
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(word), rank) for rank, word in enumerate(words)))
    return {word: rank for rank, word in enumerate(words)}


def train_sentencepiece(path, **options):
    with open(path, "wb") as file:
        lines = iter([*SOURCE.splitlines(), string.printable[:94]])
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=file, vocab_size=900, minloglevel=2, num_threads=1, **options
        )
    return sentencepiece.SentencePieceProcessor(model_file=str(path))


@pytest.fixture(scope="module")
def kinds(gpt2, smollm, tmp_path_factory):
    """Tokenizers built as those of the models that they are named after, each with its codec and its oracle."""
    folder, found = tmp_path_factory.mktemp("tokenizers"), {}
    ranks = write_tiktoken(folder / "a.tiktoken", gpt2)
    keys = {"pattern": LLAMA3_PATTERN, "special_tokens": ("<|endoftext|>",), "eos_token": "<|endoftext|>"}
    llama = tokenizer_of(str(folder / "a.tiktoken"), **keys)
    oracle = tiktoken.Encoding("a", pat_str=LLAMA3_PATTERN, mergeable_ranks=ranks, special_tokens={})
    found["llama3"] = llama, oracle.encode_ordinary
    qwen = tokenizers.Tokenizer.from_str(llama.backend_tokenizer.to_str().replace("{1,3}", ""))
    qwen.normalizer = tokenizers.normalizers.NFC()
    for name, each in {"gpt2": gpt2, "smollm": smollm, "qwen3": PreTrainedTokenizerFast(tokenizer_object=qwen)}.items():
        found[name] = each, lambda text, each=each: each.backend_tokenizer.encode(text, add_special_tokens=False).ids
    bpe = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    bpe |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True, "character_coverage": 1.0}
    gemma = bpe | {"add_dummy_prefix": False, "user_defined_symbols": ["<b>", "\n", "▁▁"]}
    sparse = bpe | {"character_coverage": 0.99}
    for name, options in {"llama2": bpe, "gemma3": gemma, "t5": {"bos_id": -1}, "sparse": sparse}.items():
        model = train_sentencepiece(folder / f"tokenizer.{name}", **options)
        found[name] = tokenizer_of(str(folder / f"tokenizer.{name}")), model.encode
    return {name: (tokenizer, make_codec(tokenizer), oracle) for name, (tokenizer, oracle) in found.items()}


def fast_ids(codec, texts, lacks_bytes=False):
    trial = engine.Trial()
    found = [ids.tolist() for ids in codec.encode(texts, trial)]
    assert trial.mismatch is None
    assert trial.refusal is None or (lacks_bytes and "has no token in vocabulary" in trial.refusal)
    return found


@pytest.mark.parametrize("name", ["gpt2", "smollm", "qwen3", "llama3", "llama2", "gemma3"])
@settings(max_examples=25)
@given(texts=st.lists(TEXTS, min_size=10, max_size=30))
def test_the_engine_gives_the_references_ids(kinds, name, texts):
    _, codec, oracle = kinds[name]
    assert fast_ids(codec, texts, lacks_bytes=name == "smollm") == list(map(oracle, texts))


@pytest.mark.parametrize("name", ["gpt2", "qwen3", "llama3", "gemma3"])
def test_every_character_of_unicode_gives_the_references_ids(kinds, name):
    _, codec, oracle = kinds[name]
    draw, characters = random.Random(0), [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
    # The planes that have letters, marks and digits get neighbours of every class.
    characters[:0x20000] = [each + draw.choice(GLUE) for each in characters[:0x20000]]
    texts = ["".join(characters[start : start + 200]) for start in range(0, len(characters), 200)]
    assert [text for text, ids in zip(texts, fast_ids(codec, texts), strict=True) if ids != oracle(text)] == []


@pytest.mark.parametrize("name", ["gpt2", "smollm", "qwen3", "llama2", "gemma3", "t5"])
def test_a_long_text_in_pieces_has_the_ids_of_the_whole(kinds, name, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 1500)
    _, codec, oracle = kinds[name]
    draw, lengths = random.Random(1), []
    mixed = "".join(draw.choices([*GLUE, "<|endoftext|>", "你好。", "x" * 300, " " * 300], k=3000))

    def watched(texts):
        lengths.extend(map(len, texts))
        return [np.array(oracle(text), np.int32) for text in texts]

    assert pieces.in_pieces(watched, [SOURCE[:30_000]], within_words=False)[0].tolist() == oracle(SOURCE[:30_000])
    assert max(lengths) < 5000
    texts = ["a", mixed, "ab" * 2000]
    assert [ids.tolist() for ids in codec.encode(texts)] == list(map(oracle, texts))


@pytest.mark.parametrize("name", ["gpt2", "qwen3", "llama3", "llama2"])
@pytest.mark.parametrize("letters", ["ACGT", "0123456789", "a", "=", " ", "你好吗"])
def test_text_without_spaces_is_encoded_in_pieces_too(kinds, name, letters, monkeypatch):
    def watched(texts):
        lengths.extend(map(len, texts))
        return codec._reference(texts)

    monkeypatch.setattr(pieces, "PIECE", 2003)
    (_, codec, oracle), text, lengths = kinds[name], "".join(random.Random(3).choices(letters, k=12_000)), []
    assert pieces.in_pieces(watched, [text], within_words=True)[0].tolist() == oracle(text)
    assert max(lengths) < 7000


def test_a_stretch_that_cannot_be_cut_is_refused_past_a_limit(kinds, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 2000)
    monkeypatch.setattr(pieces, "LONGEST", 8000)
    _, codec, oracle = kinds["t5"]
    assert codec.encode(["ab" * 4000])[0].tolist() == oracle("ab" * 4000)
    with pytest.raises(DataError, match="over 8,000 characters from 'abab"):
        codec.encode(["ab" * 4001])


def test_the_engine_agrees_on_all_that_anyone_takes_for_white_space(gpt2):
    backend, steps = tokenizers.Tokenizer.from_str(gpt2.backend_tokenizer.to_str()), tokenizers.pre_tokenizers
    # The engine has no scanner of its own for this pattern, and gives it to PCRE2.
    split = steps.Split(tokenizers.Regex(r"\p{L}+| ?[^\s\p{L}]++|\s+(?!\S)|\s+"), "isolated")
    backend.pre_tokenizer = steps.Sequence([split, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    characters = [
        chr(code) for code in range(0x10000) if unicodedata.category(chr(code)) in ("Zs", "Zl", "Zp", "Cc", "Cf")
    ]
    texts = [f"\u1828 {each}\u1821{each} {each}{each}." for each in characters]
    codec = make_codec(PreTrainedTokenizerFast(tokenizer_object=backend))
    assert fast_ids(codec, texts) == [backend.encode(text).ids for text in texts]


def as_published(kinds, change):
    """Gemma's tokenizer.json as its makers publish it, with one change."""
    described = json.loads(sentencepiece_as_json(kinds["gemma3"][0].sp_model.serialized_model_proto())[0])
    split = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
    described["pre_tokenizer"] = split
    for token in described["added_tokens"]:
        token["normalized"] = token["rstrip"] = change == "stripping token" and token["content"] == "<b>"
    if change == "prefix":
        steps = [{"type": "Prepend", "prepend": "▁"}, described["normalizer"]]
        described["normalizer"] = {"type": "Sequence", "normalizers": steps}
    elif change == "split at marks":
        split["pattern"] = {"String": "▁"}
    elif change == "no normalizer":
        described["normalizer"] = None
    elif change == "a space among the tokens":
        described["model"]["vocab"][" "] = len(described["model"]["vocab"])
    return tokenizers.Tokenizer.from_str(json.dumps(described))


@pytest.mark.parametrize(
    "change", [None, "prefix", "stripping token", "split at marks", "no normalizer", "a space among the tokens"]
)
def test_a_tokenizer_is_restated_with_real_spaces_only_where_that_changes_no_id(kinds, change):
    backend, draw = as_published(kinds, change), random.Random(2)
    assert (engine.with_real_spaces(backend.to_str()) != backend.to_str()) == (change in (None, "prefix"))
    texts = ["".join(draw.choices([*GLUE, "the", " of", "▁▁"], k=12)) for _ in range(500)]
    codec = make_codec(PreTrainedTokenizerFast(tokenizer_object=backend))
    assert fast_ids(codec, texts) == [backend.encode(text).ids for text in texts]


def long_chat(turns, seed=0):
    """A text, and a span in every turn. Edges fall anywhere, within words too."""
    draw = random.Random(seed)
    text = "".join(draw.choices([*GLUE, *SOURCE[:3000].split(), "你好。", "x" * 40, " " * 40], k=30 * turns))
    edges = sorted(draw.sample(range(len(text)), 2 * turns))
    return text, list(zip(edges[::2], edges[1::2], strict=True))


@pytest.mark.parametrize("name", ["gpt2", "qwen3", "llama2", "gemma3", "t5"])
def test_the_spans_of_a_long_chat_are_those_that_whole_heads_give(kinds, name):
    oracle, (text, spans) = kinds[name][2], long_chat(60)
    ids, expected = np.array(oracle(text)), []
    for start, stop in spans:
        first, last = (np.array(oracle(text[:edge])) for edge in (start, stop))
        expected.append((ranges.shared_length(ids, first), min(len(last), ranges.shared_length(ids, last) + 1)))
    assert ranges.ranges_by_heads(lambda texts: [np.array(oracle(t)) for t in texts], text, ids, spans) == expected


def test_the_text_encoded_for_a_chats_spans_grows_with_its_length_and_not_its_square(kinds):
    def work(turns):
        def counted(texts):
            sizes.extend(map(len, texts))
            return codec.encode(texts)

        sizes, codec, (text, spans) = [], kinds["llama2"][1], long_chat(turns)
        ranges.ranges_by_heads(counted, text, codec.encode([text])[0], spans)
        return sum(sizes) / len(text)

    assert work(600) < 1.5 * work(60)


@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_bisection_finds_the_tokens_that_the_tokenizers_own_search_finds(kinds, name, monkeypatch):
    found = []
    for reach in (0, sys.maxsize):
        monkeypatch.setattr(ranges, "_SHORT_SEARCH", reach)
        found.append(kinds[name][1].encode_spans([Rendered(*long_chat(300))])[0][1])
    assert found[0] == found[1] and len(found[0]) == 300


@pytest.fixture
def corpus(tmp_path, monkeypatch, small_shards):  # noqa: F811
    monkeypatch.setattr(stores, "WORTH_ENGINE", 0)
    (tmp_path / "a.jsonl").write_text(jsonl({"text": f"{n} {SOURCE[n * 200 :][:200]}"} for n in range(100)))
    return tmp_path / "a.jsonl"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (None, None),
        ("missing", "fastokens is not installed"),
        ("always wrong", "gives other ids than this tokenizer"),
        ("wrong in a late shard", "encodes all of this source again"),
        ("raising", "fastokens fails on some of it (no room)"),
    ],
)
def test_the_store_is_the_same_whatever_becomes_of_the_engine(
    kinds, corpus, tmp_path, monkeypatch, caplog, fault, message
):
    real, calls = engine.Engine._ids, []

    def faulty(self, texts):
        # The probe gives one text at a time, and a shard all of its own.
        if len(texts) == 1 and fault != "always wrong":
            return real(self, texts)
        calls.append(texts)
        if fault == "raising" and len(calls) == 3:
            raise RuntimeError("no room")
        found = real(self, texts)
        if fault == "wrong in a late shard" and len(calls) == 1:
            # Something that the sample of the first shard may miss.
            found[0] = found[0][:-1]
        wrong = fault == "always wrong" or (fault == "wrong in a late shard" and len(calls) == 4)
        return [ids[:-1] for ids in found] if wrong else found

    monkeypatch.setattr(engine.Engine, "_ids", faulty)
    tokenizer = kinds["llama2"][0]
    load(corpus, tmp_path / "slow", tokenizer=tokenizer, sources=[{"path": corpus, "engine": "reference"}])
    assert not calls
    if fault == "missing":
        monkeypatch.setitem(sys.modules, "fastokens", None)
    load(corpus, tmp_path / "fast", tokenizer=tokenizer)
    assert files_in(tmp_path / "fast") == files_in(tmp_path / "slow")
    assert caplog.text.count(message) == 1 if fault else len(calls) > 5 and "fastokens" not in caplog.text


@pytest.mark.parametrize(("name", "message"), [("t5", "does not take this tokenizer"), ("sparse", "gives other ids")])
def test_a_tokenizer_that_the_engine_cannot_serve_is_named_once(kinds, corpus, tmp_path, caplog, name, message):
    # Where `<` is no token of its own, fastokens 0.3 takes the text `<0x41>` for that byte.
    load(corpus, tmp_path / "cache", tokenizer=kinds[name][0])
    assert caplog.text.count(f"fastokens {message}") == 1


def test_chats_have_the_same_store_on_the_engine(smollm, corpus, tmp_path, caplog):
    texts = [json.loads(line)["text"] for line in corpus.read_text().splitlines()]
    corpus.write_text(jsonl({"messages": [user(text[:50]), assistant(text[50:])]} for text in texts))
    for name in ("auto", "reference"):
        load(
            corpus,
            tmp_path / name,
            tokenizer=smollm,
            sources=[{"path": corpus, "engine": name}],
            collator={"length": 512},
        )
    assert files_in(tmp_path / "auto") == files_in(tmp_path / "reference") and "fastokens" not in caplog.text


def test_a_sentencepiece_model_frames_text_as_maxtext_does(kinds, tmp_path):
    for name, bos in (("llama2", [1]), ("t5", [])):
        tokenizer, codec, oracle = kinds[name]
        assert encode({"text": "a </s> b"}, tokenizer).columns["input_ids"].tolist() == [*bos, *oracle("a </s> b"), 2]
        assert pickle.loads(pickle.dumps(codec)).encode(["an option"])[0].tolist() == oracle("an option")
    assert kinds["llama2"][1].fingerprint != kinds["gemma3"][1].fingerprint
    chatting = tokenizer_of(kinds["llama2"][0].vocab_file, chat_template="plain")
    encoded = encode({"messages": [user("help"), assistant("usage")]}, chatting)
    assert 2 in encoded.columns["labels"] and "usage" in learned(encoded, chatting)[0]
    with pytest.raises(ConfigError, match=r"chat template.*path of the file"):
        tokenizer_of(kinds["llama2"][0], chat_template="plain")


def test_a_sentencepiece_model_may_begin_with_its_settings(kinds, tmp_path):
    # Protocol buffers take their fields in any order, and MaxText's file for Gemma 4 has the pieces last.
    model = ModelProto.FromString(kinds["gemma3"][0].sp_model.serialized_model_proto())
    parts = [ModelProto(**{name: getattr(model, name)}) for name in ("normalizer_spec", "trainer_spec", "pieces")]
    (tmp_path / "tokenizer.model").write_bytes(b"".join(part.SerializeToString() for part in parts))
    codec = make_codec(tokenizer_of(str(tmp_path / "tokenizer.model")))
    assert fast_ids(codec, [SOURCE[:500]]) == [kinds["gemma3"][2](SOURCE[:500])]


def test_a_tiktoken_file_of_llama_3s_size_gets_its_special_tokens(gpt2, tmp_path):
    write_tiktoken(tmp_path / "tokenizer.model", gpt2, 128_000)
    (tmp_path / "a.jsonl").write_text(jsonl([{"text": "a<|eot_id|>"}]))
    config = {"sources": [tmp_path / "a.jsonl"], "cache": tmp_path / "cache", "collator": {"length": 16}}
    pipe = Pipeline.from_config(config, tokenizer=str(tmp_path / "tokenizer.model"), batch_size=1)
    ids = pipe[0]["input_ids"][pipe[0]["segment_ids"] > 0].tolist()
    assert ids[:2] == [128_000, 64] and ids[-1] == 128_001 and 128_009 not in ids
    assert len(pipe.tokenizer) == 128_256 and pipe.tokenizer.convert_tokens_to_ids("<|eot_id|>") == 128_009


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (b"YQ== 0\nYg== 1\n", {}, "not Llama 3's.*Set tokenizer.pattern"),
        (b"YQ== 0\nYg== 5\n", {}, "gaps or repeats"),
        (b"\n\x0e\n\x05<unk", {}, "cannot load.*as a sentencepiece file"),
        (b"{}", {"pattern": "a"}, "only for a tiktoken file"),
    ],
)
def test_a_model_file_that_cannot_serve(tmp_path, content, keys, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        tokenizer_of(str(tmp_path / "file"), **keys)
