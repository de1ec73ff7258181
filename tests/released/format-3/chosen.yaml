sources:
  - {path: chats.jsonl, keep_columns: [id], exclude: unwanted.jsonl, attach: scores.jsonl}
tokenizer: bytes
collator: {length: 80, max_segments: 3, example_fields: [score]}
deduplicate: true
validation: {holdout: 0.2}
batch_size: 2
epochs: 2
cache: cache
