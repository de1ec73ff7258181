sources: [ids.jsonl]
collator: {length: 16, max_segments: 6}
batch_size: 4
epochs: 2
seed: 7
cache: cache
