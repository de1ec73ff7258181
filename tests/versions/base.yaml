sources: [documents.jsonl]
tokenizer: bytes
collator: {length: 1024}
batch_size: 1
