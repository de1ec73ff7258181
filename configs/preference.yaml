# Preference pairs for DPO, packed several to a row. Paths are relative to this file.
sources:
  - path: data/pairs.jsonl  # prompt, chosen and rejected
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
collator: {name: preference, length: 512, max_pairs: 8}
batch_size: 2
