sources: [id_pairs.jsonl]
collator: {name: preference, length: 48, max_pairs: 4}
batch_size: 2
epochs: 2
seed: 7
cache: cache
