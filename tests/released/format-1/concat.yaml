sources: [text.jsonl]
tokenizer: bytes
collator: {length: 128, layout: maxtext}
packing: concat
batch_size: 8
epochs: 2
seed: 7
cache: cache
