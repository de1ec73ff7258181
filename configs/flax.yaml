# For examples/train_flax.py. Paths are relative to this file.
sources:
  - path: data/text.jsonl  # JSON Lines with a `text` column
tokenizer: openai-community/gpt2
collator: {name: causal_lm, length: 256}
batch_size: 8  # rows in the global batch; a multiple of the number of devices
epochs: 2
epoch_end: continue  # only the last step has filler
seed: 0
