sources: [pairs.jsonl]
collator:
  name: preference
  length: 40
  max_pairs: 2
  example_fields: [margin]
tokenizer: bytes
batch_size: 2
epochs: 2
seed: 7
cache: cache
