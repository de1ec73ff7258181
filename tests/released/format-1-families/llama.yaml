sources: [answers.jsonl]
tokenizer: bytes
collator: {name: llama, length: 32, truncation_side: left}
overflow: truncate
batch_size: 2
epochs: 2
seed: 7
cache: cache
