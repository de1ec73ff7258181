sources: [text.jsonl]
tokenizer: bytes
collator: {name: qwen2vl, length: 64, max_patches: 0}
batch_size: 2
epochs: 2
seed: 7
cache: cache
