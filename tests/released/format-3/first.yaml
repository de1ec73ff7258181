sources:
  - {path: a.jsonl, name: a, packing: concat}
  - {path: b.jsonl, name: b, take: 8}
  - {path: c.jsonl, name: c}
collator: {length: 8}
skip: [{step: 1, batches: 1}]
overflow: split
batch_size: 2
seed: 3
cache: cache
allow_changes: [length, weights, sources]
