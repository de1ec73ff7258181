# Processed examples, for DeepSeek-VL2. Paths are relative to this file.
sources:
  - path: data/deepseekvl2.jsonl
# The sizes and ids are those of the tiny sample data; the defaults are the released model's.
collator: {name: deepseekvl2, length: 64, max_tiles: 4, image_size: 8, patch_size: 2}
batch_size: 2
