sources:
- path: text.jsonl
  keep_columns: [note]
source_ids: true
collator:
  length: 16
  max_segments: 3
  example_fields: {label: int8, big: int64}
  token_fields:
    gain:
      dtype: float16
      shape: [2]
  loss_weights: true
tokenizer: bytes
batch_size: 2
epochs: 2
seed: 7
cache: cache
