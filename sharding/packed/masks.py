"""A model's inputs: attention masks, in which true means "may attend", and the features of media among the text."""

from dataclasses import dataclass, field

from oneshape.collators.families.bagel_plan import CAUSAL, NOISE, require_mask_keys
from oneshape.collators.layouts import PLACES, layout_of
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.options import Positive, convert
from oneshape.sharding.packed.framework import Array, Arrays, Framework


@dataclass(frozen=True)
class Attention:
    """The one description of attention, from which every mask is made. Its arrays have a value for each token.

    Attributes:
        groups: A query sees only the keys that have its own value here.
        ends: A query sees only the keys whose end lies beyond its place in the row.
        depths: What a window measures. By default it is the place in the row.
        causal: Whether a query sees no key that comes after it.
        places: Where each token stood, if the rows were reordered.
    """

    groups: Array | None = None
    ends: Array | None = None
    depths: Array | None = None
    causal: bool = field(default=True, metadata={"static": True})
    places: Array | None = None

    @property
    def tokens(self) -> Array:
        """Whichever of `groups` and `ends` it has."""
        return self.groups if self.ends is None else self.ends


class Masks(Framework):
    """Each public method but `attention_of` and `allowed` is a function of `sharding.jax` and of `sharding.xla`."""

    def batch_mask(self, batch: Arrays, *, window: int | None = None) -> Array:
        """The bool mask `[..., 1, L, L]` of a batch in any layout, with or without shared prefixes. For one tree:

            input_ids      p r a r b       1 . . . .
            subtree_ends   5 3 3 5 5       1 1 . . .
                                           1 1 1 . .
                                           1 . . 1 .
                                           1 . . 1 1

        It is causal, except for `masked_lm` and `bagel`. Models whose images or prompts see ahead need
        `image_block_mask` or `prefix_mask`.

        Args:
            batch: With whole rows, in the order in which the loader gave them, which may be the zigzag one.
            window: For sliding-window attention: hide tokens that are this far away in their own sequence, or more.
        """
        if "attention_modes" in batch:
            if window is not None:
                raise ConfigError(f"window: found {window}, but the mask of bagel has none. Leave it out.")
            return self.bagel_attention_mask(batch)
        attention = self.attention_of(batch)
        tokens, places = attention.tokens, self._places(attention)
        is_misplaced = attention.ends is not None and self.is_at_hand(tokens) and _is_misplaced(tokens, places)
        if self.is_cut(batch, tokens) or is_misplaced:
            raise DataError(
                "batch: found rows that are cut into pieces or reordered, expected them as the loader gave them. "
                "Make the mask first, and then cut or reorder it with the rows."
            )
        return self._mask(attention, window)

    def attention_of(self, batch: Arrays) -> Attention:
        """What attends to what in a batch that has one sequence of tokens."""
        layout = layout_of(batch)
        if layout.encoder:
            raise DataError("batch: found an encoder and a decoder, which have three masks. Call seq2seq_masks.")
        keys = [layout.ends, layout.positions] if layout.ends else [layout.decoder_mask or layout.segments]
        if not all(key in batch for key in keys):
            raise DataError(f"batch: found the keys {sorted(batch)}, expected {keys}. Pass the whole batch.")
        first, *others = (self.array(batch[key], self.xp.int32) for key in keys)
        places = self.array(batch[PLACES], self.xp.int32) if PLACES in batch else None
        if layout.ends:
            return Attention(ends=first, depths=others[0], places=places)
        return Attention(first, causal=not layout.masked, places=places)

    def allowed(self, queries: Attention, keys: Attention, window: int | None) -> Array:
        """The bool mask `[..., 1, Q, K]` between some queries and some keys."""

        def asking(values: Array) -> Array:
            return values[..., None, :, None]

        def asked(values: Array) -> Array:
            return self.whole_rows(values)[..., None, None, :]

        here, there = self._places(queries), self._places(keys)
        mask = asking(queries.groups) == asked(keys.groups) if keys.ends is None else asking(here) < asked(keys.ends)
        if queries.causal:
            mask = mask & (asking(here) >= asked(there))
        if window is not None:
            here, there = (here, there) if keys.depths is None else (queries.depths, keys.depths)
            mask = mask & (abs(asking(here) - asked(there)) < convert(Positive, window, "window"))
        return mask

    def attention_mask(self, segment_ids: Array, *, causal: bool = True, window: int | None = None) -> Array:
        """The bool mask `[..., 1, L, L]` that keeps each token within its own example. True means "may attend".

            segment_ids   1 1 2 0        1 . . .
                                         1 1 . .
                                         . . 1 .
                                         . . . 1

        Padding attends to padding, as in splash attention, so that no row of the softmax is empty.

        Args:
            segment_ids: `[..., L]`.
            causal: Whether to hide later tokens.
            window: For sliding-window attention: hide tokens that are this many places away, or more.
        """
        ids = self.array(segment_ids)
        if not ids.ndim or "int" not in str(ids.dtype):
            raise DataError(
                f"segment_ids: found {ids.dtype}{list(ids.shape)}, expected integers of shape [rows, length]."
            )
        return self._mask(Attention(ids, causal=causal), window)

    def image_block_mask(self, segment_ids: Array, image_index: Array, *, window: int | None = None) -> Array:
        """Gemma's bool mask `[..., 1, L, L]`, in which a run of image tokens sees all of itself. For `a <i> <i> b`:

            1 . . .
            1 1 1 .
            1 1 1 .
            1 1 1 1

        Args:
            segment_ids: `[..., L]`.
            image_index: `[..., L]`, -1 for text. For videos too, pass the maximum of it and `video_index`.
            window: A token sees nothing that lies this many places or more before it, even of its own image.
        """
        is_image = self.whole_rows(self.array(image_index)) >= 0
        runs = self._same(self.array(~is_image, self.xp.int32).cumsum(-1))
        places = self.arange(is_image.shape[-1], is_image)
        ahead = self._among(segment_ids, is_image) & runs & (places[:, None] < places)
        return self.attention_mask(segment_ids, window=window) | ahead

    def prefix_mask(self, segment_ids: Array, prefix: Array, *, window: int | None = None) -> Array:
        """PaliGemma's bool mask `[..., 1, L, L]`, in which each example's prefix sees all of itself. For one of two:

            1 1 . .
            1 1 . .
            1 1 1 .
            1 1 1 1

        Args:
            segment_ids: `[..., L]`.
            prefix: `[..., L]`, true for the tokens of a prefix: `batch["token_type_ids"] == 0`.
            window: Any other token sees only those that are fewer than this many places before it.
        """
        prefix = self.array(prefix)
        if prefix.dtype != self.xp.bool:
            raise DataError(f"prefix: found {prefix.dtype}, expected bool. Pass batch['token_type_ids'] == 0.")
        return self.attention_mask(segment_ids, window=window) | self._among(segment_ids, self.whole_rows(prefix))

    def bagel_attention_mask(self, batch: Arrays) -> Array:
        """The bool mask `[..., 1, L, L]` of a `bagel` batch. Padding attends to padding.

        causal   1 . . . . .
        full     1 1 1 . . .
        full     1 1 1 . . .
        noise    1 1 1 1 1 .
        noise    1 1 1 1 1 .
        causal   1 1 1 . . 1      no other split sees a noised image
        """
        require_mask_keys(batch)
        if PLACES in batch:
            raise DataError("batch: found tokens in the zigzag order, which bagel's mask does not take. Leave it out.")
        modes = self.array(batch["attention_modes"])
        sees_ahead = (modes != CAUSAL)[..., None, :, None]
        hidden = (self.whole_rows(modes) == NOISE)[..., None, None, :]
        return (self.attention_mask(batch["segment_ids"]) & ~hidden) | (self._same(batch["split_ids"]) & sees_ahead)

    def seq2seq_masks(self, batch: Arrays) -> tuple[Array, Array, Array]:
        """The bool masks of the encoder `[B, 1, L, L]`, the decoder `[B, 1, T, T]` and cross-attention `[B, 1, T, L]`.

        The decoder's padding sees all of the encoder, so that no row of a softmax is empty.

        Args:
            batch: Of `seq2seq`, in either layout.
        """
        layout = layout_of(batch)
        if not layout.encoder:
            raise DataError(
                f"batch: found the keys {sorted(batch)}, expected those of the collator seq2seq. Pass them all."
            )
        encoder, decoder = self.array(batch[layout.encoder[2]]), self.array(batch[layout.segments])
        asking = decoder[..., None, :, None]
        cross = (asking == self.whole_rows(encoder)[..., None, None, :]) | (asking == 0)
        return self.attention_mask(encoder, causal=False), self.attention_mask(decoder), cross

    def vision_attention_mask(
        self, segment_ids: Array, *, positions: Array | None = None, window: int | None = None
    ) -> Array:
        """The bool mask `[..., 1, P, P]` that keeps each patch within its image or time slice. Padding sees padding.

        Args:
            segment_ids: The batch's `patch_segment_ids`, `[..., P]`.
            positions: Its `patch_positions`, `[..., P, 2]`; needed for windows.
            window: The side of Qwen2.5-VL's square windows in patches, `window_size // patch_size`. Patches keep their
                order, so the encoder need not permute them.
        """
        mask = self.attention_mask(segment_ids, causal=False)
        if window is None:
            return mask
        if positions is None:
            raise ConfigError("found a window but no positions. Pass the batch's patch_positions too.")
        cells = self.array(positions) // convert(Positive, window, "window")
        return mask & self._same(cells[..., 0]) & self._same(cells[..., 1])

    def merge_media(self, embeddings: Array, features: Array, index: Array) -> Array:
        """The embeddings, with each placeholder's replaced by its feature. Unused slots may hold anything, even NaN.

        Args:
            embeddings: `[B, L, D]`, or `[B, 2, L, D]` for pairs.
            features: The encoder's output for all of a row's slots, `[B, ..., D]`. For pairs it is `[B, F, D]` where
                the sides share their media, and `[B, 2, F, D]` where they do not.
            index: The batch's `image_index`, `video_index` or `audio_index`.
        """
        embeddings, features, index = map(self.array, (embeddings, features, index))
        if index.ndim == 3 and features.ndim == 3:
            features = self.xp.broadcast_to(features[:, None], (len(features), index.shape[1], *features.shape[1:]))
        rows, width = index.shape[:-1], embeddings.shape[-1]
        fits = features.ndim > index.ndim and (*features.shape[: len(rows)], features.shape[-1]) == (*rows, width)
        if embeddings.shape[:-1] != index.shape or not fits:
            raise DataError(
                f"found embeddings {list(embeddings.shape)}, features {list(features.shape)} and an index "
                f"{list(index.shape)}, expected [B, L, D], [B, ..., D] and [B, L]. Reshape the features into rows."
            )
        gathered = self.take(self.array(features.reshape(*rows, -1, width), embeddings.dtype), index.clip(min=0))
        return self.xp.where(index[..., None] >= 0, gathered, embeddings)

    def _mask(self, attention: Attention, window: int | None) -> Array:
        return self.allowed(attention, attention, window)

    def _places(self, attention: Attention) -> Array:
        tokens = attention.tokens
        return self.arange(tokens.shape[-1], tokens) if attention.places is None else attention.places

    def _same(self, values: Array) -> Array:
        """True between any two tokens that have the same value."""
        values = self.array(values)
        return values[..., None, :, None] == self.whole_rows(values)[..., None, None, :]

    def _among(self, segment_ids: Array, chosen: Array) -> Array:
        """True between any two chosen tokens of one example."""
        return self._same(segment_ids) & chosen[..., None, :, None] & chosen[..., None, None, :]


def _is_misplaced(ends: Array, places: Array) -> bool:
    """Whether some subtree ends before its own first token, or beyond the row."""
    return bool(((ends <= places) | (ends > places.shape[-1])).any())
