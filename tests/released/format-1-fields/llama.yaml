sources:
- path: text.jsonl
  keep_columns: [note]
overflow: truncate
collator:
  name: llama
  length: 24
  example_fields: [label]
  loss_weights: true
tokenizer: bytes
batch_size: 2
epochs: 2
seed: 7
cache: cache
