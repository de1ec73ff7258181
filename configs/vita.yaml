# Processed examples, for VITA. Paths are relative to this file.
sources:
  - path: data/vita.jsonl
# The sizes and ids are those of the tiny sample data; the defaults are the released model's.
collator: {name: vita, length: 64, max_images: 4, image_size: 8, image_seq_length: 4}
batch_size: 2
