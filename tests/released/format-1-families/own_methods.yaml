sources: [text.jsonl]
tokenizer: bytes
collator: {name: 'own_family:Reversed', length: 64}
batch_size: 2
epochs: 2
seed: 7
cache: cache
