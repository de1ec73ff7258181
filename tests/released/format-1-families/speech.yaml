sources:
- {path: speech.jsonl, language: en}
processor: openai/whisper-tiny
collator: {name: whisper, length: 24}
batch_size: 1
epochs: 3
seed: 7
cache: cache
