# Chats with images, videos and audio, for VITA. Paths are relative to this file.
# No test has loaded this model. The tests run this file with a small stand-in for it.
sources:
  - path: data/image_chats.jsonl
  - path: data/video_chats.jsonl
    max_video_frames: 8
  - path: data/audio_chats.jsonl
    audio_cmvn: data/neutral.mvn  # changes nothing; to train, name the am.mvn that comes with SenseVoice
tokenizer: VITA-MLLM/VITA-Audio-Plus-Vanilla
collator: {name: vita, length: 8192, max_images: 16, max_audios: 2, pixel_dtype: uint8}
batch_size: 2
