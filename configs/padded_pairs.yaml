# Preference pairs for DPO in Tunix, one to a row. Paths are relative to this file.
sources:
  - path: data/pairs.jsonl  # prompt, chosen and rejected
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
collator: {name: padded_pairs, max_prompt_length: 256, max_response_length: 256}
batch_size: 2
