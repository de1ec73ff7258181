"""The real chat templates that trl ships, and a small tokenizer for each."""

import functools
import importlib.util
import pathlib
import re

import tokenizers
from transformers import PreTrainedTokenizerFast

from oneshape.config.text import EncodeOptions
from oneshape.text.chat import ChatFormat
from oneshape.text.model_files import LLAMA3_PATTERN

TEMPLATES = pathlib.Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# One of each name, without its later versions.
STOCK = [path for path in sorted(TEMPLATES.glob("*.jinja")) if not re.search(r"_training|_v\d", path.stem)]


def format_of(source, **options):
    return ChatFormat(source, {"bos_token": "<s>", "eos_token": "</s>"}, EncodeOptions(**options))


def source_of(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


@functools.cache
def tokenizer_for(name):
    """Bytes with a few merges, a BOS that it adds by itself, and the template's markers as special tokens."""
    source = source_of(name)
    merges = [("Ċ", "Ċ"), ("Ġ", "N"), ("Ġ", "Y"), ("e", "r")]
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(LLAMA3_PATTERN), "isolated")
    letters = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, letters])
    backend.decoder = tokenizers.decoders.ByteLevel()
    markers = re.findall(r"<[|\uff5c][^<> ]+>|<\w+_of_turn>|\[gMASK\]|\W\|EOS\|\W", source)
    backend.add_special_tokens(["<s>", "</s>", *sorted(set(markers))])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", len(pieces))])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source)
