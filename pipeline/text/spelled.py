"""Special tokens that users' text spells out: finds them, and encodes them as text where they are not meant as tokens.

Each is swapped for a stand-in before a template sees the text. What spells a special token after that is the
template's. Those get private names, which a copy of the tokenizer knows in place of the usual ones, and the stand-ins
become text again. So the text is still tokenized as a whole:

    record      Hi <eos>
    rendered    <user>Hi STAND-IN<eos>
    tokenized   NAME-1 Hi <eos> NAME-2
"""

import bisect
import itertools
import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from oneshape.core.errors import DataError
from oneshape.records.content import Answers, Chat, Completion, Document, Pair
from oneshape.records.conversation import texts_of
from oneshape.records.notes import COUNTED, Notes
from oneshape.text.codec import BREAK, Codec, Rendered
from oneshape.text.engine import Trial
from oneshape.text.ranges import Ranges

# It passes through any filter unchanged, and its first character is rare, which is quick to rule out.
_STAND_IN = "~zq0spelled"
# Unicode keeps this character for a program's own use.
_PRIVATE = "\ufdd0"
_AS_TOKEN = COUNTED + "the text spells a special token, which is encoded as that token."
_AS_TEXT = (
    COUNTED + "the text spells a special token, which is encoded as text. For the token, set special_tokens: token."
)

_MARKUP = re.compile(
    r"</?(\w+:)?(think|thinking|reasoning|answer|tools?|tool_calls?|tool_response|box|ref|quad|point)>|\[/?THINK\]"
    r"|<\|((box|quad|object_ref)_(start|end)|\w+_reward)\|>|<\|/?(ref|det|grounding)\|>|<(extra_id_|loc_?|seg)\d+>"
)
"""Special tokens that data writes on purpose, and that neither open nor end a turn."""
_OF_ANSWERS = re.compile(r"think|thought|tool.?(call|sep)|arg_(key|value)|<\|channel>|<channel\|>", re.IGNORECASE)
"""Those that only an answer may write."""
_ROLE_MARKER = re.compile(r"<[|\uff5c][^<>\s]+>|</?(?:\w+_of_turn|user|assistant|system)>|\[/?INST\]")
_FIRST_TURN = r"[<\[#| ]*(user|system|human|inst|sys)\s*[>\]|:]"
_ANSWER_TURN = (
    r"(?:{})\s*(assistant|model|gpt)\b|[<\[][^<>\[\]\s]*(assistant|model|chatbot|/inst)[^<>\[\]\s]*[>\]]|\bassistant:"
)


class SpelledTokens:
    """Encodes as the codec does, but for the special tokens that `escaped` has taken out of a text, and for `BREAK`.

    Args:
        tokenizer: One of transformers, or a built-in one, whose special tokens no text spells.
        codec: Its codec.
        mode: The source's `special_tokens`.
        meant: The ids of special tokens that the data writes on purpose.
    """

    def __init__(self, tokenizer: Any, codec: Codec, mode: str = "auto", meant: Sequence[int] = ()) -> None:
        named = set(getattr(tokenizer, "all_special_tokens", ()))
        added = getattr(tokenizer, "added_tokens_decoder", {})
        # DeepSeek's tokenizers do not flag the tokens of roles as special.
        named |= set(_ROLE_MARKER.findall(str(getattr(tokenizer, "chat_template", ""))))
        special: dict[Any, str] = {
            at: str(token) for at, token in added.items() if (token.special or str(token) in named) and at not in meant
        }
        if getattr(tokenizer, "split_special_tokens", False) and not (mode == "text" and tokenizer.chat_template):
            # Such a tokenizer takes them for text by itself.
            special = {}
        self._tokens = sorted(special.values(), key=lambda token: (-len(token), token))
        self._firsts = sorted({token[0] for token in self._tokens} | ({_STAND_IN[0]} if special else set()))
        self._bos, self._eos = special.get(codec.bos_id, ""), special.get(codec.eos_id, "")
        self._codec, self._mode, self._swaps = codec, mode, mode != "token" and bool(special)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key != "_renamed"}

    def escaped(self, content: Any, text: str, notes: Notes, *, templated: bool = True) -> Any:
        """A record's content, or a string, as it is to be rendered. `text` is all of it in one string.

        A chat that is not `templated` only holds a document, or a prompt and its completion, among media.
        """
        if not self.may_spell(text) or not (self._anywhere.search(text) or _STAND_IN in text or _has_parts(content)):
            return content
        if self._swaps and _PRIVATE in text:
            raise DataError(f"found {_PRIVATE!a}, which is no character, beside a special token. Remove it.")
        if self._mode == "token" and self._anywhere.search(text):
            notes.add(_AS_TOKEN)
        return self._content(content, notes) if templated else self._among_media(content, notes)

    def may_spell(self, text: str) -> bool:
        """A quick test that most texts fail, and that all pass for which `escaped` has anything to do."""
        return any(map(text.__contains__, self._firsts))

    def is_rendered(self, text: str) -> bool:
        """Whether a text is plainly a rendered chat: it begins as one does, and has the header of an answer."""
        return bool(self._first_turn.match(text) and self._answer_turn.search(text))

    def encode(self, texts: list[str], trial: Trial | None = None) -> list[np.ndarray]:
        """The ids of each text."""
        return self._each(texts, self._codec.encode, trial)

    def encode_targets(self, texts: list[str], trial: Trial | None = None) -> list[np.ndarray]:
        """The same for a decoder."""
        return self._each(texts, self._codec.encode_targets, trial)

    def encode_spans(self, rendered: Sequence[Rendered], trial: Trial | None = None) -> list[tuple[np.ndarray, Ranges]]:
        """The ids of each text, and the tokens of its spans."""
        own = {at: self._marked(*each[:2], trial) for at, each in enumerate(rendered) if self._is_marked(each.text)}
        return _around(own, rendered, self._codec.encode_spans, trial)

    def _each(self, texts: list[str], encode: Callable[..., list[np.ndarray]], trial: Trial | None) -> list[np.ndarray]:
        own = {at: self._marked(text, [], trial)[0] for at, text in enumerate(texts) if self._is_marked(text)}
        return _around(own, texts, encode, trial)

    def _is_marked(self, text: str) -> bool:
        return BREAK in text or (self._swaps and "~" in text and _STAND_IN in text)

    def _content(self, content: Any, notes: Notes) -> Any:
        if isinstance(content, Pair):
            return Pair(*(self._content(side, notes) for side in content))
        if isinstance(content, Answers):
            return content._replace(each=tuple(self._content(each, notes) for each in content.each))
        if isinstance(content, Document):
            return Document(self._content(content.text, notes))
        if isinstance(content, str):
            return self._plain(self._ended(content), self.is_rendered(content), self._in_messages, notes)
        if isinstance(content, Completion):
            prompt, completion = content.prompt, content.completion and self._ended(content.completion)
            rendered = self.is_rendered(prompt + (completion or "")) or bool(self._last_turn.search(prompt[-64:]))
            completion = completion and self._plain(completion, rendered, self._in_answers, notes)
            return Completion(self._plain(prompt, rendered, self._in_messages, notes), completion)
        return self._swapped(content, self._in_messages, notes) if self._swaps else content

    def _among_media(self, chat: Chat, notes: Notes) -> Chat:
        def escaped(content: Any) -> Any:
            if isinstance(content, str):
                text = self._ended(content) if content is last else content
                return self._plain(text, rendered, self._in_answers, notes)
            return [part | {"text": escaped(part["text"])} if part["type"] == "text" else part for part in content]

        messages = chat.conversation.messages
        texts = ["", *(text for message in messages for text in texts_of(message))]
        rendered, last = self.is_rendered("".join(texts)), texts[-1]
        messages = [message | {"content": escaped(message["content"])} for message in messages]
        return chat._replace(conversation=chat.conversation._replace(messages=messages))

    def _ended(self, text: str) -> str:
        """Without the white space after a final EOS, which would hide that the text has one."""
        ends = self._eos and self._mode != "text" and text[-1:].isspace() and text.rstrip().endswith(self._eos)
        return text.rstrip() if ends else text

    def _plain(self, text: str, rendered: bool, tokens: re.Pattern[str], notes: Notes) -> str:
        """Text that no template formats. A BOS that begins it and an EOS that ends it are its frame."""
        if not self._swaps:
            return text
        if self._mode == "text":
            return self._swapped(text, tokens, notes)
        start, stop = 0, len(text)
        while self._bos and text.startswith(self._bos, start):
            start += len(self._bos)
        while self._eos and text.endswith(self._eos, start, stop):
            stop -= len(self._eos)
        inner = self._swapped(text[start:stop], _any_of(()) if rendered else tokens, notes)
        return text[:start] + inner + text[stop:]

    def _swapped(self, value: Any, tokens: re.Pattern[str], notes: Notes) -> Any:
        if isinstance(value, str):
            value = value.replace(_STAND_IN, f"{_STAND_IN}xj")
            value, count = tokens.subn(lambda match: f"{_STAND_IN}{self._tokens.index(match[0])}xj", value)
            notes.update([_AS_TEXT] if count else [])
            return value
        if isinstance(value, dict):
            own = self._in_answers if value.get("role") == "assistant" and "content" in value else tokens
            if "role" in value and "content" in value:
                value = value | {"content": _unsplit(value["content"], own)}
            return {
                self._swapped(key, tokens, notes): self._swapped(item, own if key == "content" else tokens, notes)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            items = [self._swapped(item, tokens, notes) for item in value]
            return value._make(items) if hasattr(value, "_make") else items
        return value

    @cached_property
    def _anywhere(self) -> re.Pattern[str]:
        """Finds the tokens in JSON too."""
        return _any_of({*self._tokens, *(json.dumps(token, ensure_ascii=False)[1:-1] for token in self._tokens)})

    @cached_property
    def _in_messages(self) -> re.Pattern[str]:
        return _any_of(token for token in self._tokens if self._mode == "text" or not _MARKUP.fullmatch(token))

    @cached_property
    def _in_answers(self) -> re.Pattern[str]:
        control = (token for token in self._tokens if self._in_messages.fullmatch(token))
        return _any_of(token for token in control if self._mode == "text" or not _OF_ANSWERS.search(token))

    @cached_property
    def _first_turn(self) -> re.Pattern[str]:
        return re.compile(rf"\s*(?:{self._anywhere.pattern}|{_FIRST_TURN})", re.IGNORECASE)

    @cached_property
    def _answer_turn(self) -> re.Pattern[str]:
        return re.compile(_ANSWER_TURN.format(self._anywhere.pattern), re.IGNORECASE)

    @cached_property
    def _last_turn(self) -> re.Pattern[str]:
        return re.compile(rf"(?:{self._answer_turn.pattern})(?:\s|<[^<>]+>)*$", re.IGNORECASE)

    @cached_property
    def _renamed(self) -> tuple[Codec | None, dict[str, str], re.Pattern[str]]:
        """The copy of the tokenizer, its names, and what finds the stand-ins and the special tokens."""
        names = {token: f"<{_PRIVATE}{number}>" for number, token in enumerate(self._tokens)}
        return self._codec.renamed(names), names, re.compile(rf"({_STAND_IN}\d*xj|{_any_of(self._tokens).pattern})")

    def _marked(self, text: str, spans: Ranges, trial: Trial | None) -> tuple[np.ndarray, Ranges]:
        if not (self._swaps and "~" in text and _STAND_IN in text):
            return _across_breaks(self._codec, text, spans, trial)
        twin, names, pattern = self._renamed
        pieces = pattern.split(text)
        before = list(itertools.accumulate(map(len, pieces), initial=0))
        for at in range(1, len(pieces), 2):
            if (piece := pieces[at]) in names:
                pieces[at] = names[piece] if twin else piece
            elif number := piece[len(_STAND_IN) : -2]:
                token = self._tokens[int(number)]
                # A tokenizer that cannot be copied does not see a token that it gets in two halves.
                pieces[at] = token if twin else token[0] + BREAK + token[1:]
            else:
                pieces[at] = _STAND_IN
        after = list(itertools.accumulate(map(len, pieces), initial=0))

        def moved(edge: int) -> int:
            at = bisect.bisect_right(before, edge) - 1
            return after[at] + (0 if at % 2 else edge - before[at])

        return _across_breaks(twin or self._codec, "".join(pieces), [(moved(a), moved(b)) for a, b in spans], trial)


def _around(own: dict[int, Any], items: Sequence[Any], encode: Callable[..., Any], trial: Trial | None) -> list[Any]:
    """A result for each item: its `own`, or else what `encode` gives when it gets all the others at once."""
    rest = [item for at, item in enumerate(items) if at not in own]
    usual = iter(encode(rest, trial) if rest else ())
    return [own[at] if at in own else next(usual) for at in range(len(items))]


def _across_breaks(codec: Codec, text: str, spans: Ranges, trial: Trial | None) -> tuple[np.ndarray, Ranges]:
    """Encodes each stretch between two `BREAK`s on its own."""
    parts: list[np.ndarray] = []
    ranges: dict[int, tuple[int, int]] = {}
    start = count = 0
    for piece in text.split(BREAK):
        # Some tokenizers put a space before a text, so a later stretch is given a beginning to throw away.
        lead = next((each for each in "\na" if start and not codec.joins(each + piece[:4], 1)), "")
        stop, shift, skipped = start + len(piece), len(lead) - start, len(codec.encode([lead])[0]) if lead else 0
        own = {
            at: (max(a, start) + shift, min(b, stop) + shift)
            for at, (a, b) in enumerate(spans)
            if max(a, start) < min(b, stop) or start <= a == b <= stop
        }
        if own:
            ((ids, found),) = codec.encode_spans([Rendered(lead + piece, list(own.values()))], trial)
            for at, (first, after) in zip(own, found, strict=True):
                ranges[at] = ranges.get(at, (count + max(first - skipped, 0),))[0], count + after - skipped
        else:
            (ids,) = codec.encode([lead + piece], trial)
        parts.append(ids[skipped:])
        start, count = stop + 1, count + len(parts[-1])
    return np.concatenate(parts), list(ranges.values())


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=lambda token: (-len(token), token)))) or "(?!)")


def _has_parts(content: Any) -> bool:
    """Whether a token could be spelled by the end of one part of a message and the start of the next."""
    if isinstance(content, Pair | Answers):
        return any(map(_has_parts, content.each if isinstance(content, Answers) else content))
    return isinstance(content, Chat) and any(type(each["content"]) is list for each in content.conversation.messages)


def _unsplit(content: Any, tokens: re.Pattern[str]) -> Any:
    """A message's content, with neighbouring parts of text as one if they spell a token between them."""
    if not isinstance(content, list):
        return content
    parts: list[Any] = []
    for is_text, group in itertools.groupby(content, lambda part: type(part) is dict and part.get("type") == "text"):
        run = list(group)
        texts = [str(part.get("text")) for part in run] if is_text else []
        split = len(tokens.findall("".join(texts))) > sum(len(tokens.findall(text)) for text in texts)
        parts += [{"type": "text", "text": "".join(texts)}] if split else run
    return parts
