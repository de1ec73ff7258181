# Chats with images and videos, for Qwen2-VL. Paths are relative to this file.
# No test has loaded this model. The tests run this file with a small stand-in for it.
sources:
  - path: data/image_chats.jsonl
  - path: data/video_chats.jsonl
    video_fps: 2
    max_video_frames: 16
processor: Qwen/Qwen2-VL-2B-Instruct
collator:
  name: qwen2vl
  length: 1024
  max_patches: 2048
  max_video_patches: 2048
  pixel_dtype: uint8
batch_size: 2
