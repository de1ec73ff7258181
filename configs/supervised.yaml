# Chats with images, for SmolVLM. Paths are relative to this file.
sources:
  - path: data/image_chats.jsonl
processor:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  images_kwargs: {size: {longest_edge: 1024}}  # up to four tiles and an overview
collator: {name: supervised, length: 1024, max_tiles: 10, pixel_dtype: uint8}
batch_size: 2
