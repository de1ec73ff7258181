# Chats with images, for LLaVA-OneVision or any other model that takes tiles. Paths are relative to this file.
# No test has loaded this model. The tests run this file with a small stand-in for it.
sources:
  - path: data/image_chats.jsonl
processor: llava-hf/llava-onevision-qwen2-0.5b-ov-hf
collator: {name: auto, length: 4096, max_tiles: 8, pixel_dtype: uint8}
batch_size: 2
