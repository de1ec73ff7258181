sources: [codes.jsonl]
collator: {name: unidisc, length: 16}
packing: none
batch_size: 4
epochs: 2
seed: 7
cache: cache
