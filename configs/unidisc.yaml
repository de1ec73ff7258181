# Text and image codes from two weighted sources. Paths are relative to this file.
sources:
  - {path: data/unidisc_images.jsonl, weight: 3}
  - {path: data/unidisc_text.jsonl, weight: 1}
# The sizes and ids are those of the tiny sample data; use your model's.
collator: {name: unidisc, length: 20, bos_id: 1, eos_id: 2, image_token_id: 3}
batch_size: 2
