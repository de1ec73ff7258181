sources:
- path: [image_chats.jsonl, video_chats.jsonl, audio_chats.jsonl]
  max_video_frames: 2
  audio_cmvn: neutral.mvn
tokenizer: ./tokenizer
collator: {name: vita, length: 256, image_size: 8, image_seq_length: 2, max_patch_grid: 4,
  max_images: 12, max_audios: 2, max_audio_frames: 20, pixel_dtype: uint8}
packing: none
batch_size: 1
epochs: 2
seed: 7
cache: cache
