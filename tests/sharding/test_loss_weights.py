"""`packed_loss` against torch's own cross-entropy of each example alone."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import oneshape
from oneshape.collators.base import to_tensors
from oneshape.sharding import jax as on_jax

TABLE = np.random.default_rng(0).normal(size=(20, 20)).astype(np.float32)
EXAMPLES = [
    {"input_ids": [3, 4, 5, 6], "loss_weights": [9, 0.5, 0, 2]},
    {"input_ids": [7, 8, 9], "labels": [-100, -100, 9], "weight": 3},
    {"input_ids": [10, 11]},
]


@pytest.mark.parametrize("framework", ["jax", pytest.param("torch", marks=pytest.mark.xla)])
@pytest.mark.parametrize(
    ("name", "options", "inputs"),
    [
        ("causal_lm", {}, "input_ids"),
        ("causal_lm", {"layout": "maxtext"}, "inputs"),
        ("causal_lm", {"layout": "t5x"}, "decoder_input_tokens"),
        ("llama", {}, "input_ids"),
    ],
)
def test_each_tokens_loss_is_multiplied_by_its_weight(framework, name, options, inputs):
    total = count = 0
    for example in EXAMPLES:
        ids, skip = example["input_ids"], int(options.get("layout") != "t5x")
        labels = torch.tensor(example.get("labels", ids)[skip:])
        losses = functional.cross_entropy(torch.tensor(TABLE[[0, *ids[:-1]][skip:]]), labels, reduction="none")
        weights = example.get("weight", 1) * torch.tensor(example.get("loss_weights", [1] * len(ids))[skip:])
        total, count = total + float(losses @ weights.float()), count + int(((labels != -100) & (weights > 0)).sum())
    collator = oneshape.collators.get(name, length=9, loss_weights=True, **options)
    pipe = oneshape.Pipeline.from_source(EXAMPLES, collator, batch_size=4)
    helpers, batch, logits = on_jax, pipe[0], TABLE[pipe[0][inputs]]
    if framework == "torch":
        from oneshape.sharding import xla as helpers

        batch, logits = to_tensors(batch), torch.tensor(logits)
    assert int(helpers.count_loss_tokens(batch)) == pipe.loss_tokens(0) == count
    assert float(helpers.packed_loss(logits, batch)) == pytest.approx(total / count, rel=1e-5)
    assert float(helpers.packed_loss(logits, batch, loss_tokens=2)) == pytest.approx(total / 2, rel=1e-5)
