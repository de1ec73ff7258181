"""The encoder of documents, prompts, chats, pairs and token ids."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from oneshape.collators.inputs import IGNORE
from oneshape.config.roles import MEDIA_ROLES
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.examples import Example, Ragged
from oneshape.encoders.base import Context, Draft, Drafts, Record, attempt
from oneshape.encoders.chats import ChatEncoder, prompt_key
from oneshape.encoders.joins import CONTINUATION, QUESTION, TAKEN_AS, continues
from oneshape.records.cells import is_blank
from oneshape.records.content import Answers, Chat, Completion, Document, Pair, TokenIds
from oneshape.records.conversation import MEDIA_KEYS, media_of, texts_of
from oneshape.records.notes import COLUMN, Notes
from oneshape.records.record_types import Match
from oneshape.text.codec import Rendered
from oneshape.text.engine import Trial
from oneshape.text.ranges import Ranges
from oneshape.text.sequences import SIDES, Columns, Framing, from_one_prompt, labelled, paired, weighted


class _Work(NamedTuple):
    """The texts of one example, and what makes its columns from their ids once the whole batch is tokenized."""

    kind: str
    finish: Callable[..., Columns]
    texts: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    rendered: tuple[Rendered, ...] = ()
    example: Example | None = None
    answer: int | None = None


class _Planned(NamedTuple):
    """A record that has been read and rendered."""

    key: int
    prompt: int | None
    works: list[_Work]
    notes: Notes
    right: int | None = None
    compared: bool = False


class TextEncoder(ChatEncoder):
    """Encodes the records of one source that hold no media."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        options, needs, tokenizer = self.source, self.needs, context.tokenizer
        self._recognise  # noqa: B018 (a mistake in `columns` shows before any file is read)
        # Such a tokenizer would encode these as plain text inside a message.
        self._sanitized = tokenizer.all_special_tokens if getattr(tokenizer, "sanitize_control_tokens", False) else []
        if self._codec is not None:
            self._frame = Framing(self._codec, False if needs.wrapped else options.add_bos)
            self._frame_target = Framing(self._codec, options.add_bos, target=True)
            for option in ("bos_id", "eos_id"):
                if (found := needs.token_ids.get(option, 0)) >= self._codec.size:
                    raise ConfigError(
                        f"collator.{option}: found {found}, but the tokenizer has {self._codec.size} tokens. Lower it."
                    )
        self.identity |= {"chat_template": self._template_hash(self._sanitized), "special_tokens": not needs.wrapped}

    def encode(self, records: Sequence[Record], path: str, trial: Trial | None = None) -> list[Drafts | DataError]:
        looked = [attempt(self._look, record) for record in records]
        if (continuations := self.continuations) is None:
            continuations = continues(Counter(each[1] for each in looked if type(each) is tuple))
        planned = [
            attempt(self._begin, record, *each, continuations, path) if type(each) is tuple else each
            for record, each in zip(records, looked, strict=True)
        ]
        sound = [each for each in planned if type(each) is _Planned]
        try:
            tokenized = self._tokenize([work for each in sound for work in each.works], trial)
            drafts = iter([attempt(_drafts, each, [next(tokenized) for _ in each.works]) for each in sound])
        except DataError:
            # The tokenizer refuses one of the texts, and the error must name its record.
            drafts = (attempt(lambda own: _drafts(own, self._tokenize(own.works, trial)), each) for each in sound)
        return [next(drafts) if type(each) is _Planned else each for each in planned]

    def document_column(self, record: Record) -> str | None:
        """The column of a plain document's text, if the values of the others have no bearing on how it is read."""
        if self._codec is None or self.source.generation_prompt or self.needs.target or self.needs.pairs:
            return None
        match = attempt(self._recognise.by_names, record)
        plain = type(match) is Match and match.type == "text" and len(match.columns) == 1 and not match.watched
        return match.columns["text"] if plain else None

    def documents(self, texts: list[str], notes: Counter[str], trial: Trial | None) -> Ragged:
        """The `input_ids` of plain documents. `notes` gets those that depend on their text."""
        escaped = list(texts)
        for at in compress(range(len(texts)), map(self._spelled.may_spell, texts)):
            own: Notes = set()
            escaped[at] = self._spelled.escaped(texts[at], texts[at], own)
            notes.update(own)
        return self._frame.all(self._spelled.encode(escaped, trial))

    def _look(self, record: Record) -> tuple[Match, str | None]:
        match = self._recognise(record)
        look = self._joins.look(record, match) if self._codec and self.source.as_chat is None else None
        # A target is a sequence of its own, so nothing is glued to it.
        return match, CONTINUATION if self.needs.target and look == QUESTION else look

    def _begin(self, record: Record, match: Match, look: str | None, continuations: bool, path: str) -> _Planned:
        notes: Notes = {look, TAKEN_AS[continuations]} if look else set()
        join = self._joins.between(record, match, look, continuations=continuations)
        content = self._content(record, match, notes, join)
        for role in MEDIA_ROLES:
            if role in match.columns and not is_blank(record[match.columns[role]]):
                if match.type != "text":
                    raise self._media_error(role, f"leave them out with columns: {{{role}: null}}")
                notes.add(COLUMN + match.columns[role])
        # With a target, the key of token ids is already that of their prompt.
        prompt = None if self.needs.target and isinstance(content, TokenIds) else prompt_key(content)
        key, content = self._escaped(content, notes)
        if self._codec is None and not isinstance(content, TokenIds):
            raise ConfigError(
                f"{path} holds text, but no tokenizer is set. Set `tokenizer`, as to bytes or a hub name."
            )
        if not isinstance(content, Answers):
            return _Planned(key, prompt, self._works(content, notes), notes)
        compared = bool(self.needs.max_answers)
        each = enumerate(self._works(answer, notes, compared) for answer in content.each)
        works = [work._replace(answer=index) for index, own in each for work in own]
        return _Planned(key, prompt, works, notes, content.right, compared)

    def _works(self, content: Any, notes: Notes, compared: bool = False) -> list[_Work]:
        return self._plan_chat(content, notes, compared) if isinstance(content, Chat) else [self._plan(content, notes)]

    def _plan(self, content: Any, notes: Notes) -> _Work:
        if isinstance(content, TokenIds):
            self._require_known_ids(content.columns)
            return _Work(
                "pair" if self.needs.pairs else "tokens",
                lambda: content.columns,
                example=content.padded if self.needs.fields else None,
            )
        if isinstance(content, Pair):
            return self._plan_pair(content, notes)
        if self.source.generation_prompt:
            return _Work("prompt", self._open_prompt, texts=(content[0],))
        if isinstance(content, Document):
            if self.needs.target:
                raise DataError(
                    "found plain text, but target_length asks for a prompt and a completion. Unset it; or to pre-train "
                    "T5, use the collator seq2seq with span_corruption: {}."
                )
            return _Work("text", self._document, texts=(content.text,))
        if self.needs.target:
            return _Work("completion", self._translation, texts=(content.prompt,), targets=(content.completion or "",))
        if self.source.loss_on == "all":
            return _Work("completion", self._document, texts=(_joined(content).text,))
        return _Work("completion", lambda side: labelled(*self._completed(*side)), rendered=(_joined(content),))

    def _plan_chat(self, chat: Chat, notes: Notes, compared: bool) -> list[_Work]:
        self._require_text(chat)
        sequences = self._render(chat, notes, compared)
        if self.source.generation_prompt:
            return [_Work("prompt", self._unlabelled, texts=(sequences[0].text,))]
        return [_Work("chat", lambda side: labelled(*side), rendered=(each,)) for each in sequences]

    def _plan_pair(self, pair: Any, notes: Notes) -> _Work:
        if isinstance(pair.chosen, Completion):
            sides = tuple(map(_joined, pair))
            return _Work("pair", lambda a, b: paired(self._completed(*a), self._completed(*b)), rendered=sides)
        for side in pair:
            self._require_text(side)
        return _Work("pair", paired, rendered=tuple(self._render_pair(pair, notes)))

    def _require_text(self, chat: Chat) -> None:
        messages = chat.conversation.messages
        for message in messages:
            if len(message) > 2 or type(message["content"]) is not str:
                beside = [kind for key, kind in MEDIA_KEYS.items() if not is_blank(message.get(key))]
                for kind in [part["type"] for part in media_of([message])] + beside:
                    raise self._media_error(f"a message with {kind} content", "remove it")
        for token in self._sanitized if self.source.special_tokens == "token" else ():
            if any(token in text for message in messages for text in texts_of(message)):
                raise DataError(
                    f"a message spells the special token {token!r}, which this tokenizer is set to escape "
                    "(sanitize_control_tokens). Leave out special_tokens: token, or remove it from the message."
                )

    def _tokenize(self, works: list[_Work], trial: Trial | None) -> Iterator[list[Any]]:
        """The arguments of each `finish`. The tokenizer gets the whole batch at once, for its threads."""
        if (codec := self._spelled) is None:
            return iter([[] for _ in works])
        arguments: list[list[Any]] = [[] for _ in works]
        encoders = {"texts": codec.encode, "targets": codec.encode_targets, "rendered": codec.encode_spans}
        for name, encode in encoders.items():
            items = [(own, item) for own, work in zip(arguments, works, strict=True) for item in getattr(work, name)]
            for (own, _), result in zip(items, encode([item for _, item in items], trial), strict=True):
                own.append(result)
        return iter(arguments)

    def _document(self, ids: np.ndarray) -> Columns:
        return {"input_ids": self._frame(ids)[0]}

    def _translation(self, prompt: np.ndarray, target: np.ndarray) -> Columns:
        return {"input_ids": self._frame(prompt)[0], "labels": self._frame_target(target)[0]}

    def _open_prompt(self, ids: np.ndarray) -> Columns:
        # An encoder reads a finished text, but a decoder must not see EOS before it has begun.
        return self._unlabelled(self._frame(ids, close=self.needs.target)[0])

    def _unlabelled(self, ids: np.ndarray) -> Columns:
        if not len(ids):
            raise DataError("found an empty prompt, expected at least one token. Remove the record.")
        return {"input_ids": ids, "labels": np.full(len(ids), IGNORE, np.int32)}

    def _completed(self, ids: np.ndarray, ranges: Ranges) -> tuple[np.ndarray, Ranges]:
        framed, moved = self._frame(ids)
        return framed, [(min(max(ranges[0][0] + moved, 0), len(framed) - 1), len(framed))]

    def _require_known_ids(self, columns: Columns) -> None:
        codec = self._codec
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


def _drafts(record: _Planned, tokenized: Iterable[list[Any]]) -> Drafts:
    key, prompt, works, notes, right, compared = record
    drafts = []
    for work, own in zip(works, tokenized, strict=True):
        weights = [each.weights for each in work.rendered]
        found = weighted(SIDES if len(weights) == 2 else [""], own, weights) if any(weights) else {}
        columns = work.finish(*own)
        drafts.append(
            Draft(columns, None, work.example, work.kind, key, False, found, notes, prompt, work.answer, right)
        )
    if compared:
        from_one_prompt([draft.columns for draft in drafts])
    return drafts[0] if len(drafts) == 1 else drafts


def _joined(content: Completion) -> Rendered:
    text = content.prompt + (content.completion or "")
    return Rendered(text, [(len(content.prompt), len(text))])
