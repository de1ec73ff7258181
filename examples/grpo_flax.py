"""Teaches a small Flax transformer by GRPO to count on from its prompt's last digit, and to stop after 9.

python examples/grpo_flax.py [--steps N]
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import oneshape
from oneshape.sharding.jax import batch_mask, spread_examples, token_log_probs
from oneshape.testing import Compilations

EOS = 10  # The digits are their own ids.
PROMPTS, GROUP = 16, 8
PROMPT_LENGTH, COMPLETION_LENGTH = 12, 6
CLIP = 0.2


class Transformer(nnx.Module):
    """One layer. It takes its positions and its mask from the batch, and so it can take shared prompts."""

    def __init__(self, rngs, width=32):
        self.tokens = nnx.Embed(EOS + 1, width, rngs=rngs)
        self.positions = nnx.Embed(PROMPT_LENGTH + COMPLETION_LENGTH, width, rngs=rngs)
        self.qkv = nnx.LinearGeneral(width, (3, 2, width // 2), rngs=rngs)  # Two heads.
        self.head = nnx.Linear(width, EOS + 1, rngs=rngs)

    def __call__(self, batch):
        x = self.tokens(batch["input_ids"]) + self.positions(batch["position_ids"])
        q, k, v = jnp.unstack(self.qkv(x), axis=2)
        return self.head(x + jax.nn.dot_product_attention(q, k, v, mask=batch_mask(batch)).reshape(x.shape))


@nnx.jit
def sample(model, prompts, prompt_mask, key):
    """Completes prompts that are padded on the left. Gives the tokens, their log-probabilities and their mask."""
    real = jnp.pad(prompt_mask.astype(jnp.int32), ((0, 0), (0, COMPLETION_LENGTH)), constant_values=1)
    batch = {"position_ids": jnp.maximum(real.cumsum(-1) - 1, 0), "segment_ids": real}

    def next_token(ids, place):
        log_probs = jax.nn.log_softmax(model({**batch, "input_ids": ids})[:, place - 1])
        token = jax.random.categorical(jax.random.fold_in(key, place), log_probs)
        return ids.at[:, place].set(token), log_probs[jnp.arange(len(ids)), token]

    ids = jnp.pad(prompts, ((0, 0), (0, COMPLETION_LENGTH)))
    ids, log_probs = jax.lax.scan(next_token, ids, PROMPT_LENGTH + jnp.arange(COMPLETION_LENGTH))
    completions = ids[:, PROMPT_LENGTH:]
    return completions, log_probs.T, (completions == EOS).cumsum(-1) - (completions == EOS) == 0


def reward(prompts, completions, mask):
    """The share of a completion's tokens that are one more than the token before."""
    before = np.concatenate([prompts[:, -1:], completions[:, :-1]], axis=1)
    return (completions == before + 1).mean(-1, where=mask)


def grpo_loss(model, batch, loss_tokens):
    ratios = jnp.exp(token_log_probs(model(batch), batch) - batch["old_log_probs"])
    advantages = spread_examples(batch["advantages"], batch)
    gains = jnp.minimum(ratios * advantages, ratios.clip(1 - CLIP, 1 + CLIP) * advantages)
    return -gains.sum(where=batch["labels"] != -100) / loss_tokens


@nnx.jit
def train_step(model, optimizer, batch, loss_tokens):
    optimizer.update(model, nnx.grad(grpo_loss)(model, batch, loss_tokens))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args(argv)

    @nnx.jit
    def start():
        model = Transformer(nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)

    model, optimizer = start()
    random, compilations = np.random.default_rng(0), Compilations()
    for step in range(1, args.steps + 1):
        prompts = random.integers(0, EOS, (PROMPTS, PROMPT_LENGTH)).repeat(GROUP, axis=0)
        prompt_mask = np.arange(PROMPT_LENGTH) >= random.integers(0, PROMPT_LENGTH, (PROMPTS, 1)).repeat(GROUP, axis=0)
        completions, log_probs, mask = jax.device_get(sample(model, prompts, prompt_mask, jax.random.key(step)))

        rewards = reward(prompts, completions, mask).reshape(PROMPTS, GROUP)
        advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)
        packed = oneshape.pack_rollouts(
            prompts,
            completions,
            prompt_mask=prompt_mask,
            completion_mask=mask,
            example_fields={"advantages": advantages.ravel()},
            token_fields={"old_log_probs": log_probs},
            length=64,
            batch_size=8,
            share_prefixes=True,
        )
        # The number of batches follows the data, but their shape does not.
        for batch in packed:
            with compilations:
                train_step(model, optimizer, batch, packed.loss_tokens / len(packed))
        if step % 10 == 1 or step == args.steps:
            print(f"step {step}/{args.steps}  reward {rewards.mean():.2f}  batches {len(packed)}", flush=True)
    print(f"compilations: {compilations.count}")


if __name__ == "__main__":
    main()
