sources: [text.jsonl]
tokenizer: bytes
collator: {name: 'own_family:Counted', length: 64, max_segments: 3}
batch_size: 2
epochs: 2
seed: 7
cache: cache
