"""The encoder of documents, prompts, chats, pairs and token ids."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from oneshape.collators.inputs import IGNORE
from oneshape.collators.needs import Needs
from oneshape.config.roles import MEDIA_ROLES
from oneshape.config.text import EncodeOptions
from oneshape.core.errors import ConfigError, DataError, located
from oneshape.core.examples import Example, Ragged
from oneshape.encoders.base import Draft, Encoder, Record, attempt
from oneshape.records.cells import is_blank
from oneshape.records.content import Chat, Completion, Content, Document, Pair, TokenIds, content_key, text_of
from oneshape.records.conversation import MEDIA_KEYS, media_of, texts_of
from oneshape.records.layouts import Match, Recogniser
from oneshape.records.marks import PIECES
from oneshape.records.notes import COLUMN, Notes
from oneshape.records.reader import PROMPTED, layout_note, read_content
from oneshape.records.unused import dropped
from oneshape.text.chat import ChatFormat, Rendered
from oneshape.text.codec import Codec, Ranges, make_codec
from oneshape.text.sequences import SIDES, Columns, Framing, labelled, paired, weighted
from oneshape.text.spelled import SpelledTokens

_VERSION = 1
"""Raised whenever the same records and options come to give other ids or labels."""


class _Work(NamedTuple):
    """The texts of one record, and what makes its columns from their ids once the whole batch is tokenized."""

    kind: str
    finish: Callable[..., Columns]
    texts: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    rendered: tuple[Rendered, ...] = ()
    example: Example | None = None


class TextEncoder(Encoder):
    """Encodes the records of one source that hold no media."""

    def __init__(self, options: EncodeOptions, tokenizer: Any, needs: Needs, family: str) -> None:
        options = EncodeOptions(**{key.name: getattr(options, key.name) for key in dataclasses.fields(EncodeOptions)})
        self._options, self._family, self._has_fields = options, family, bool(needs.fields)
        self._takes_pairs, self._seq2seq = needs.pairs, needs.target
        require_answers(options, needs, family)
        self._recognise = Recogniser(
            options.columns, prompts=options.generation_prompt, pairs=needs.pairs, prefer_ids=tokenizer is None
        )
        self._codec = None if tokenizer is None else make_codec(tokenizer)
        templates = getattr(tokenizer, "chat_template", None)
        self._chats = ChatFormat(templates, tokenizer.special_tokens_map, options) if templates else None
        # Such a tokenizer would encode these as plain text inside a message.
        self._escaped = tokenizer.all_special_tokens if getattr(tokenizer, "sanitize_control_tokens", False) else []
        self._spelled: SpelledTokens | None = None
        if self._codec is not None:
            self._spelled = SpelledTokens(tokenizer, self._codec, as_text=options.special_tokens == "text")
            self._frame = Framing(self._codec, False if needs.wrapped else options.add_bos)
            self._frame_target = Framing(self._codec, options.add_bos, target=True)
            for option in ("bos_id", "eos_id"):
                if (found := needs.token_ids.get(option, 0)) >= self._codec.size:
                    raise ConfigError(
                        f"collator.{option}: found {found}, but the tokenizer has {self._codec.size} tokens. Lower it."
                    )
        self.identity = {
            "version": _VERSION,
            "tokenizer": self._codec and self._codec.fingerprint,
            "chat_template": self._chats
            and xxhash.xxh3_64_hexdigest(f"{self._chats.identity}{self._escaped}".encode()),
            "special_tokens": not needs.wrapped,
        }

    def encode(self, records: Sequence[Record], path: str) -> list[Draft | DataError]:
        matches = [attempt(self._recognise, record) for record in records]
        # JSON leaves out what a table has as an empty cell, so a column of one record counts for those beside it.
        chats = {match.group for match in matches if type(match) is Match and match.chat and match.layout in PROMPTED}
        planned = [
            match if isinstance(match, DataError) else attempt(self._begin, record, match, chats, path)
            for record, match in zip(records, matches, strict=True)
        ]
        tokenized = self._tokenize([item[1] for item in planned if not isinstance(item, DataError)])
        return [item if isinstance(item, DataError) else attempt(_draft, *item, next(tokenized)) for item in planned]

    def document_column(self, record: Record) -> str | None:
        """The column of a plain document's text, if the values of the others have no bearing on how it is read."""
        if self._codec is None or self._options.generation_prompt or self._seq2seq or self._takes_pairs:
            return None
        match = attempt(self._recognise.by_names, record)
        plain = type(match) is Match and match.layout == "text" and len(match.columns) == 1 and not match.doubtful
        return match.columns["text"] if plain else None

    def documents(self, texts: list[str], notes: Counter[str]) -> Ragged:
        """The `input_ids` of plain documents. `notes` gets those that depend on their text."""
        assert self._spelled is not None
        escaped = []
        for text in texts:
            own: Notes = set()
            escaped.append(self._spelled.escaped(Document(text), text, own).text)
            if own:
                notes.update(own)
        return self._frame.all(self._spelled.encode(escaped))

    def _begin(self, record: Record, match: Match, chats: set[str], path: str) -> tuple[int, _Work, Notes]:
        if not match.chat and match.group in chats:
            match = match._replace(chat=True)
        notes: Notes = set()
        content = self._read(record, match, notes)
        notes.add(layout_note(match, content))
        key = content_key(content, text := text_of(content))
        if self._spelled is not None:
            content = self._spelled.escaped(content, text, notes)
        return key, self._plan(content, path, notes), notes

    def _read(self, record: Record, match: Match, notes: Notes) -> Content:
        layout, as_chat, prompts = match.layout, self._options.as_chat, self._options.generation_prompt
        if as_chat is None and self._seq2seq and self._chats is None:
            as_chat = False
        content = read_content(record, match, notes, as_chat=as_chat, target=self._seq2seq, prompts=prompts)
        for role in MEDIA_ROLES:
            if role in match.columns and not is_blank(record[match.columns[role]]):
                if layout != "text":
                    raise self._media_error(role, f"leave them out with columns: {{{role}: null}}")
                notes |= {COLUMN + match.columns[role], dropped(match.columns[role], f"columns: {{{role}: null}}")}
        if ("pair" in layout) != self._takes_pairs:
            if self._takes_pairs:
                raise DataError(
                    f"found the columns {list(record)}, but {self._family} needs chosen and rejected. "
                    "Name them in `columns`, or use the collator causal_lm."
                )
            raise DataError(
                f"found a chosen and a rejected answer, but {self._family} takes one sequence. Use the collator "
                "preference; or train on one side, with columns: {completion: chosen} or {messages: chosen}."
            )
        return content

    def _plan(self, content: Content, path: str, notes: Notes) -> _Work:
        if isinstance(content, TokenIds):
            self._require_known_ids(content.columns)
            return _Work(
                "pair" if self._takes_pairs else "tokens",
                lambda: content.columns,
                example=content.padded if self._has_fields else None,
            )
        if self._codec is None:
            raise ConfigError(
                f"{path} holds text, but no tokenizer is set. Set `tokenizer`, as to bytes or a hub name."
            )
        if isinstance(content, Pair):
            return self._plan_pair(content, path, notes)
        if isinstance(content, Chat):
            return self._plan_chat(content, path, notes)
        if self._options.generation_prompt:
            return _Work("prompt", self._open_prompt, texts=(content[0],))
        if isinstance(content, Document):
            if self._seq2seq:
                raise DataError(
                    "found plain text, but target_length asks for a prompt and a completion. Unset it; or to pre-train "
                    "T5, use the collator seq2seq with span_corruption: {}."
                )
            return _Work("text", self._document, texts=(content.text,))
        if self._seq2seq:
            return _Work("completion", self._translation, texts=(content.prompt,), targets=(content.completion or "",))
        if self._options.loss_on == "all":
            return _Work("completion", self._document, texts=(_joined(content).text,))
        return _Work("completion", lambda side: labelled(*self._completed(*side)), rendered=(_joined(content),))

    def _plan_chat(self, chat: Chat, path: str, notes: Notes) -> _Work:
        chats = self._format_for(chat, path)
        if not self._options.generation_prompt:
            return _Work("chat", lambda side: labelled(*side), rendered=(chats.render(*chat, notes),))
        messages = chat.conversation.messages
        if chat.first_answer:
            messages = messages[: chat.first_answer]
        while messages and messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        if not messages:
            raise DataError("found only answers, expected a message to answer. Remove the record.")
        return _Work(
            "prompt", self._unlabelled, texts=(chats.prompt(chat.conversation._replace(messages=messages), notes),)
        )

    def _plan_pair(self, pair: Pair, path: str, notes: Notes) -> _Work:
        sides = []
        for name, side in zip(pair._fields, pair, strict=True):
            with located(name):
                if isinstance(side, Chat):
                    require_whole_answers(side)
                    sides.append(self._format_for(side, path).render(*side, notes))
                else:
                    sides.append(_joined(side))
        if isinstance(pair.chosen, Completion):
            return _Work("pair", lambda a, b: paired(self._completed(*a), self._completed(*b)), rendered=tuple(sides))
        first, second = (side.spans[0][0] for side in sides)
        shorter, longer = sorted((sides[0].text[:first], sides[1].text[:second]), key=len)
        if not longer.startswith(shorter):
            raise DataError(
                "the text before the two answers differs, expected one prompt. With loss_on: last, only the last "
                "messages may differ; and a template must write the prompt alike whatever follows it."
            )
        return _Work("pair", paired, rendered=tuple(sides))

    def _format_for(self, chat: Chat, path: str) -> ChatFormat:
        messages = chat.conversation.messages
        for message in messages:
            if len(message) > 2 or type(message["content"]) is not str:
                beside = [kind for key, kind in MEDIA_KEYS.items() if not is_blank(message.get(key))]
                for kind in [part["type"] for part in media_of([message])] + beside:
                    raise self._media_error(f"a message with {kind} content", "remove it")
        if self._chats is None:
            raise ConfigError(
                f"{path} holds chats, but the tokenizer has no chat template. Use the tokenizer of a chat model, or "
                "set tokenizer: {name: ..., chat_template: plain}, or the path of a Jinja file in place of plain."
            )
        for token in self._escaped:
            if any(token in text for message in messages for text in texts_of(message)):
                raise DataError(
                    f"a message spells the special token {token!r}, which this tokenizer is set to escape "
                    "(sanitize_control_tokens). Set special_tokens: text, or remove it from the message."
                )
        return self._chats

    def _tokenize(self, works: list[_Work]) -> Iterator[list[Any]]:
        """The arguments of each `finish`. The tokenizer gets the whole batch at once, for its threads."""
        if (codec := self._spelled) is None:
            return iter([[] for _ in works])
        texts = _all_at_once(codec.encode, [work.texts for work in works])
        targets = _all_at_once(codec.encode_targets, [work.targets for work in works])
        rendered = _all_at_once(codec.encode_spans, [work.rendered for work in works])
        return (a + b + c for a, b, c in zip(texts, targets, rendered, strict=True))

    def _document(self, ids: np.ndarray) -> Columns:
        return {"input_ids": self._frame(ids)[0]}

    def _translation(self, prompt: np.ndarray, target: np.ndarray) -> Columns:
        return {"input_ids": self._frame(prompt)[0], "labels": self._frame_target(target)[0]}

    def _open_prompt(self, ids: np.ndarray) -> Columns:
        # An encoder reads a finished text, but a decoder must not see EOS before it has begun.
        return self._unlabelled(self._frame(ids, close=self._seq2seq)[0])

    def _unlabelled(self, ids: np.ndarray) -> Columns:
        if not len(ids):
            raise DataError("found an empty prompt, expected at least one token. Remove the record.")
        return {"input_ids": ids, "labels": np.full(len(ids), IGNORE, np.int32)}

    def _completed(self, ids: np.ndarray, ranges: Ranges) -> tuple[np.ndarray, Ranges]:
        framed, moved = self._frame(ids)
        return framed, [(min(max(ranges[0][0] + moved, 0), len(framed) - 1), len(framed))]

    def _require_known_ids(self, columns: Columns) -> None:
        codec: Codec | None = self._codec
        for name, ids in columns.items():
            if codec is not None and len(ids) and ids.max() >= codec.size:
                raise DataError(
                    f"{name}: found the token id {ids.max()}, but the tokenizer has {codec.size} tokens. "
                    "Set the tokenizer that made these ids, or none."
                )

    def _media_error(self, found: str, way_out: str) -> DataError:
        return DataError(
            f"found {found}, but {self._family} takes only text. Use the collator of a model that takes media, "
            f"or {way_out}."
        )


def require_answers(options: EncodeOptions, needs: Needs, family: str) -> None:
    """Raises if a source's keys leave a family of pairs no answers to compare."""
    if needs.pairs and (options.generation_prompt or options.loss_on == "all"):
        setting = "generation_prompt" if options.generation_prompt else "loss_on: all"
        raise ConfigError(f"{setting} does not go with {family}, which compares two answers. Leave it out.")


def require_whole_answers(side: Chat) -> None:
    """Raises if marks take the loss from a part of an answer in a pair, whose sides must begin at one place."""
    if any(PIECES in message for message in side.conversation.messages[side.first_answer :]):
        raise DataError("found loss marks on parts of an answer, but a pair compares whole answers. Remove the marks.")


def _draft(key: int, work: _Work, notes: Notes, tokenized: list[Any]) -> Draft:
    weights = [each.weights for each in work.rendered]
    found = weighted(SIDES if len(weights) == 2 else [""], tokenized, weights) if any(weights) else {}
    return Draft(work.kind, key, work.finish(*tokenized), None, work.example, False, found, notes)


def _joined(content: Completion) -> Rendered:
    text = content.prompt + (content.completion or "")
    return Rendered(text, [(len(content.prompt), len(text))])


def _all_at_once(encode: Callable[[Any], list[Any]], groups: list[tuple[Any, ...]]) -> list[list[Any]]:
    items = [item for group in groups for item in group]
    results = iter(encode(items) if items else ())
    return [[next(results) for _ in group] for group in groups]
