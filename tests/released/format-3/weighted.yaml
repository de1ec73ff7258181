sources:
  - {path: [a.jsonl, more.jsonl], name: a, packing: concat, weight: 2}
  - {path: c.jsonl, name: c, weight: 1, max_passes: 1}
mix:
  schedule: [{start_tokens: 350, weights: {a: 1}, only: true}]
collator: {length: 10}
epoch_end: continue
max_tokens: 450
overflow: split
batch_size: 2
seed: 3
cache: cache
allow_changes: [length, weights, sources]
