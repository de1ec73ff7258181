# Fill-in-the-middle. Paths are relative to this file.
sources: [data/text.jsonl]
tokenizer: bytes
collator:
  name: causal_lm
  length: 512
  # A code model's tokenizer has its own markers, so leave these out there. UTF-8 never uses these three bytes.
  fim: {rate: 0.5, markers: [253, 254, 255]}
batch_size: 4
