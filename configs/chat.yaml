# Chats, packed several to a row, with a loss on the assistant's turns. Paths are relative to this file.
sources:
  - path: data/chats.jsonl  # OpenAI messages; ShareGPT and Alpaca files need no other keys
    tool_format: text  # SmolLM2's template has no place for tools, so they go into the messages
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
collator: {name: causal_lm, length: 256}
batch_size: 2
