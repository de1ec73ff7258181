sources:
  - path: [ids.jsonl.gz, more.jsonl]
collator: {name: causal_lm, length: 32}
batch_size: 2
cache: cache
