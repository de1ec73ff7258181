# Prompts about images with their answers, for PaliGemma. Paths are relative to this file.
# No test has loaded this model. The tests run this file with a small stand-in for it.
sources:
  - path: data/image_prompts.jsonl
processor: google/paligemma2-3b-pt-224
collator: {name: paligemma, length: 1024, max_tiles: 3, pixel_dtype: uint8}
batch_size: 2
