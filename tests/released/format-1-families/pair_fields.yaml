sources: [pairs.jsonl]
tokenizer: bytes
collator:
  name: preference
  length: 56
  max_pairs: 2
  pair_fields: [margin]
overflow: truncate
batch_size: 2
epochs: 2
seed: 7
cache: cache
