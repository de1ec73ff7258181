# Preference pairs about images, for Qwen2-VL. Paths are relative to this file.
# No test has loaded this model. The tests run this file with a small stand-in for it.
sources:
  - path: data/image_pairs.jsonl
processor: Qwen/Qwen2-VL-2B-Instruct
collator: {name: qwen2vl_dpo, length: 1024, max_patches: 2048, max_pairs: 8, pixel_dtype: uint8}
batch_size: 2
