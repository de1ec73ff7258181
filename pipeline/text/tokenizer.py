"""Loads the tokenizer of a configuration, and tells a family what tokens it has."""

import copy
import functools
import os
import reprlib
from typing import Any

from oneshape.collators.objectives.objective import Vocabulary
from oneshape.config.tokenizer import TokenizerOptions
from oneshape.core.errors import ConfigError
from oneshape.text import model_files
from oneshape.text.builtin import BUILTINS, BuiltinTokenizer
from oneshape.text.template import PLAIN_TEMPLATE

_FALLBACKS = {"bos_id": ("bos", "cls"), "eos_id": ("eos", "sep"), "pad_id": ("pad", "eos", "sep")}


def load_tokenizer(options: TokenizerOptions, base: str) -> Any:
    """The tokenizer of a configuration whose paths are relative to `base`."""
    roles = ("bos_token", "eos_token", "pad_token")
    tokens = {role: token for role in roles if (token := getattr(options, role)) is not None}
    path = os.path.join(base, os.path.expanduser(options.name)) if isinstance(options.name, str) else ""
    kind = model_files.kind_of(path) if os.path.isfile(path) and options.name not in BUILTINS else None
    if kind != "tiktoken" and (options.pattern or options.special_tokens):
        raise ConfigError("tokenizer: `pattern` and `special_tokens` are only for a tiktoken file. Leave them out.")
    if kind:
        tokenizer = _from_model_file(kind, path, options)
    elif isinstance(options.name, str):
        tokenizer = BUILTINS[options.name]() if options.name in BUILTINS else _pretrained(options, base)
    elif isinstance(options.name, BuiltinTokenizer) or hasattr(options.name, "all_special_ids"):
        tokenizer = copy.deepcopy(options.name) if tokens or options.chat_template else options.name
    else:
        raise ConfigError(
            f"tokenizer: found {reprlib.repr(options.name)}, expected a name, a path or a tokenizer of transformers."
        )
    for role, token in tokens.items():
        if isinstance(tokenizer, BuiltinTokenizer):
            raise ConfigError(f"tokenizer.{role}: the tokens of {tokenizer.name_or_path} are fixed. Leave it out.")
        if token not in tokenizer.get_vocab():
            raise ConfigError(
                f"tokenizer.{role}: {token!r} is not in the vocabulary, and the model has no embedding for a new "
                f"token. Choose one that is, such as one of {reprlib.repr(tokenizer.all_special_tokens)}."
            )
        setattr(tokenizer, role, token)
    if options.chat_template is not None:
        if getattr(tokenizer, "is_plain_sentencepiece", False):
            raise ConfigError("tokenizer: a chat template cannot be added to this object. Give the path of the file.")
        tokenizer.chat_template = _template(options.chat_template, tokenizer.chat_template, base)
    return tokenizer


def token_options(tokenizer: Any) -> dict[str, int]:
    """The collator options that the tokenizer supplies, where the collator takes them and the user has not set them.

    CLS stands in for a missing BOS, SEP for EOS, and EOS for the pad token, so the vocabulary never grows.
    """
    options = {}
    for option, roles in _FALLBACKS.items():
        ids = (getattr(tokenizer, f"{role}_token_id", None) for role in roles)
        if (found := next((index for index in ids if index is not None), None)) is not None:
            options[option] = found
    return options


def vocabulary_of(tokenizer: Any) -> Vocabulary:
    """Of a tokenizer of transformers, or a built-in one. Its tables are read only if a family asks for them."""
    tokens: Any = functools.cache(getattr(tokenizer, "get_vocab", dict))

    def special_ids() -> list[int]:
        if isinstance(tokenizer, BuiltinTokenizer):
            return list(tokenizer._SPECIAL)
        added = (index for index, token in tokenizer.added_tokens_decoder.items() if token.special)
        return sorted({*tokenizer.all_special_ids, *added} - {None})

    mask_id = getattr(tokenizer, "mask_token_id", None)
    return Vocabulary(len(tokenizer), mask_id, special_ids, lambda token: tokens().get(token))


def _from_model_file(kind: str, path: str, options: TokenizerOptions) -> Any:
    # In MaxText, text never stands for a special token. But that is the only way for a template to write one.
    spelled = options.chat_template is not None
    try:
        if kind == "tiktoken":
            return model_files.from_tiktoken(path, options.pattern, options.special_tokens, spelled)
        return model_files.from_sentencepiece(path, spelled)
    except ImportError:
        raise ConfigError(f"tokenizer: {options.name!r} needs a library. Run `pip install sentencepiece`.") from None
    except Exception as error:  # Neither library raises anything narrower for a damaged file.
        reason = " ".join(str(error).split()).rstrip(".")
        raise ConfigError(f"tokenizer: cannot load {options.name!r} as a {kind} file: {reason}.") from error


def _pretrained(options: TokenizerOptions, base: str) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    path = os.path.join(base, os.path.expanduser(options.name))
    if not os.path.exists(path) and options.name.startswith((".", "/", "~")):
        raise ConfigError(f"tokenizer: there is no {os.path.normpath(path)}. Paths are relative to the configuration.")
    try:
        if os.path.isfile(path):
            return PreTrainedTokenizerFast(tokenizer_file=path)
        tokenizer = AutoTokenizer.from_pretrained(
            path if os.path.isdir(path) else options.name,
            revision=options.revision,
            trust_remote_code=options.trust_remote_code,
        )
    except Exception as error:  # `tokenizers` raises nothing narrower for a damaged file.
        if "trust_remote_code" in str(error) and not options.trust_remote_code:
            raise ConfigError(
                f"tokenizer: {options.name!r} comes with code of its own. If you trust it, set "
                f"tokenizer: {{name: {options.name}, trust_remote_code: true}}."
            ) from None
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__).strip().rstrip(".")
        raise ConfigError(
            f"tokenizer: cannot load {options.name!r}: {reason}. Give a hub name, a folder, a tokenizer.json, "
            f"a SentencePiece or tiktoken file, {' or '.join(BUILTINS)}."
        ) from error
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ConfigError(f"tokenizer: {options.name!r} has no vocabulary. Save the tokenizer's files there too.")
    return tokenizer


def _template(given: str, own: Any, base: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    named = {"plain": PLAIN_TEMPLATE} | (own if isinstance(own, dict) else {})
    if given in named:
        return named[given]
    try:
        with open(os.path.join(base, os.path.expanduser(given)), encoding="utf-8-sig") as file:
            return file.read()
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"tokenizer.chat_template: cannot read {given!r}: {getattr(error, 'strerror', error)}. "
            f"Give a Jinja file, Jinja text, or one of: {', '.join(named)}."
        ) from None
