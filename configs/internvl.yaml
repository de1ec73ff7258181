# Chats with images, for InternVL. Paths are relative to this file.
# No test has loaded this model. The tests run this file with a small stand-in for it.
sources:
  - path: data/image_chats.jsonl
processor:
  name: OpenGVLab/InternVL3-1B-hf
  images_kwargs: {max_patches: 6}  # tiles of an image, beside its thumbnail
collator: {name: internvl, length: 4096, max_tiles: 14, pixel_dtype: uint8}
batch_size: 2
