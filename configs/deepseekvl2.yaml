# Chats with images, for DeepSeek-VL2. Paths are relative to this file.
# No test has loaded this model. The tests run this file with a small stand-in for it.
sources:
  - path: data/image_chats.jsonl
tokenizer: deepseek-ai/deepseek-vl2-tiny
collator: {name: deepseekvl2, length: 2048, max_tiles: 10, pixel_dtype: uint8}
batch_size: 2
