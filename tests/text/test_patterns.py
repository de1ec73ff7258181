"""A pattern splits text as it does in tiktoken."""

import functools
import itertools

import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st

from oneshape.text.model_files import LLAMA3_PATTERN
from oneshape.text.patterns import splitter

LETTERS = "aAs'1\n .²_"
PATTERNS = [
    LLAMA3_PATTERN,
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s",
    r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s",
    r"^\pL+|(?:a|s){1,2}+|\d{2}?|(?s:.)",
    r"(?i)a+|(?P<word>\w+)|[^\w$]",
    r"(?m)[as]+$|(?:^..)|\x41{2}|[]\n]|.",
    r"\p{L}+",
]


@functools.cache
def oracle(pattern):
    """Every piece of up to four letters is a token, so the tokens of such a text show where it is split."""
    words = ["".join(each).encode() for size in range(1, 5) for each in itertools.product(LETTERS, repeat=size)]
    ranks = {word: rank for rank, word in enumerate(dict.fromkeys([*(bytes([byte]) for byte in range(256)), *words]))}
    return tiktoken.Encoding("a", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}), splitter(pattern)


@pytest.mark.parametrize("pattern", PATTERNS)
@settings(max_examples=10, derandomize=True)
@given(texts=st.lists(st.text(LETTERS, max_size=4), min_size=30, max_size=30))
def test_a_pattern_splits_as_in_tiktoken(pattern, texts):
    encoding, split = oracle(pattern)
    for text in [*texts, "1111", " \n a", "aa\ns", "a²_1"]:
        expected = [encoding.decode([index]) for index in encoding.encode_ordinary(text)]
        assert [piece for piece, _ in split.pre_tokenize_str(text)] == expected


@pytest.mark.parametrize("pattern", ["[[:alpha:]]+", r"\bx", "a(?i)b|c", r"[\w--a]", "(?x)a b"])
def test_syntax_with_no_counterpart_is_refused(pattern):
    with pytest.raises(ValueError, match="would read otherwise"):
        splitter(pattern)
