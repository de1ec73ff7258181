# Chats with images, for Gemma 3. Paths are relative to this file.
# No test has loaded this model. The tests run this file with a small stand-in for it.
sources:
  - path: data/image_chats.jsonl
processor: google/gemma-3-4b-it
collator: {name: gemma3, length: 1024, max_tiles: 3, pixel_dtype: uint8}
batch_size: 2
