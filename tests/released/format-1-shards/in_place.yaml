sources:
  - {path: tokens.bin, in_place: true}
collator: {name: causal_lm, length: 32}
batch_size: 2
cache: cache
