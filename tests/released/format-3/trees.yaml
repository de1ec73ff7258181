sources: [answers.jsonl]
tokenizer: bytes
collator: {length: 96, share_prefixes: true}
validation: {holdout: 0.2}
batch_size: 2
epochs: 2
cache: cache
