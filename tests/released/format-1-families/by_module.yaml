sources: [text.jsonl]
tokenizer: bytes
collator: {name: 'oneshape.collators.causal_lm:CausalLM', length: 32, wrap: true}
batch_size: 2
epochs: 2
seed: 7
cache: cache
