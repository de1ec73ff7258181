sources: [ids.jsonl]
collator: {name: llama, length: 7, target_length: 4}
overflow: truncate
batch_size: 2
epochs: 2
seed: 7
cache: cache
