sources: [pairs.jsonl]
tokenizer: bytes
collator: {name: preference, length: 64, max_pairs: 4}
batch_size: 4
epochs: 2
seed: 7
cache: cache
