# Left-padded prompts for batched generation. Paths are relative to this file.
sources:
  - path: data/chats.jsonl
    tool_format: text
    generation_prompt: true  # each chat ends where its last answer would begin; leave this out to train
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
collator: {name: llama, length: 256}
batch_size: 4
shuffle: false
