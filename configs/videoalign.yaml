# Rated pairs of videos, for a Qwen2-VL reward model. Paths are relative to this file.
# No test has loaded this model. The tests run this file with a small stand-in for it.
sources:
  - path: data/video_pairs.jsonl
    video_fps: 2
processor: Qwen/Qwen2-VL-2B-Instruct
# With no reward_token_ids, one reward is read at the last token.
collator: {name: videoalign, length: 1024, max_video_patches: 2048, max_pairs: 2, num_aspects: 3, pixel_dtype: uint8}
batch_size: 2
