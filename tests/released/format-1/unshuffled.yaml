sources: [ids.jsonl]
collator: {length: 4, layout: t5x}
overflow: truncate
shuffle: false
batch_size: 16
epochs: 2
seed: 7
cache: cache
