sources:
  - {path: text.jsonl, name: text, weight: 2}
  - {path: chats.jsonl, name: chats, weight: 1}
mix: {schedule: [{start_row: 20, weights: {chats: 3}}]}
validation: {holdout: 0.1}
tokenizer: bytes
collator: {length: 128}
batch_size: 8
epochs: 2
seed: 7
cache: cache
