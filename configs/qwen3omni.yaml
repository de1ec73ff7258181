# Chats with images, videos and audio, for Qwen3-Omni. Paths are relative to this file.
# No test has loaded this model. The tests run this file with a small stand-in for it.
sources:
  - path: data/image_chats.jsonl
  - path: data/video_chats.jsonl
    video_fps: 2
    max_video_frames: 16
  - path: data/audio_chats.jsonl
processor: Qwen/Qwen3-Omni-30B-A3B-Instruct
collator:
  name: qwen3omni
  length: 1024
  max_patches: 2048
  max_video_patches: 2048
  max_audios: 2
  max_audio_frames: 3000  # 30 seconds
  use_audio_in_video: true
  pixel_dtype: uint8
batch_size: 2
