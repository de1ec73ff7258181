import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import oneshape
from oneshape.config import load_config
from oneshape.encoders.source import SourceEncoder

TEXTS = st.lists(st.sampled_from(["<|endoftext|>", " ", "\ud800"] + ["a word"] * 9) | st.text(max_size=3), max_size=3)
CELLS = st.none() | st.integers(0, 2) | st.just("x")


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"add_bos": True},
        {"special_tokens": "text"},
        {"columns": {"text": "body"}},
        {"keep_columns": ["id"]},
        {"generation_prompt": True},
    ],
)
def test_a_batch_of_documents_is_what_its_records_give_one_by_one(gpt2, keys):
    config = load_config({"sources": [{"path": "a", **keys}], "collator": {}, "batch_size": 1})
    encoder = SourceEncoder(config.sources[0], config, oneshape.collators.get("causal_lm", length=8), [gpt2], None)
    column, batched = keys.get("columns", {}).get("text", "text"), []

    def outcome(encoded, origins, errors):
        columns = {name: (each.values, each.lengths) for name, each in encoded.columns.items()}
        return (
            encoded._replace(columns=columns)._asdict(),
            list(origins),
            {index: str(error) for index, error in errors.items()},
        )

    @given(st.data(), st.sampled_from(["id", "id", "id", "weight", "image", "answer", "system", "reasoning"]))
    def check(data, other):
        record = st.fixed_dictionaries({column: TEXTS.map("".join), other: CELLS})
        records = data.draw(st.lists(record, min_size=2, max_size=5))
        batched.append(encoder._documents(records, "a") is not None)
        np.testing.assert_equal(outcome(*encoder.encode(records, "a")), outcome(*encoder._one_by_one(records, "a")))

    check()
    assert any(batched) == keys.keys().isdisjoint({"keep_columns", "generation_prompt"})
