sources: [text.jsonl]
tokenizer: bytes
collator: {name: 'own_family:Plain', length: 64}
validation: {holdout: 0.3}
batch_size: 2
epochs: 2
seed: 7
cache: cache
