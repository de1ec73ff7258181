# Chats with images and videos, for Gemma 4. Paths are relative to this file.
# No test has loaded this model. The tests run this file with a small stand-in for it.
sources:
  - path: data/image_chats.jsonl
  - path: data/video_chats.jsonl
    max_video_frames: 8
processor: google/gemma-4-E2B-it
collator: {name: gemma4, length: 1024, max_images: 3, max_frames: 8, pixel_dtype: uint8}
batch_size: 2
