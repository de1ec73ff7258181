sources:
  - {path: b.jsonl, name: b, take: 0.9}
  - {path: [a.jsonl, more.jsonl], name: a, packing: concat}
collator: {length: 12}
epochs: 2
overflow: split
batch_size: 2
seed: 3
cache: cache
allow_changes: [length, weights, sources]
