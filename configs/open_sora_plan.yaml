# Videos and images with captions. Paths are relative to this file.
sources:
  - path: data/captions.jsonl
    resize: fit
    max_video_frames: 13  # spread over the whole clip
tokenizer: bytes  # that of the model's text encoder, such as google/mt5-xxl; a list for several
collator:
  name: open_sora_plan
  max_frames: 13
  max_height: 48
  max_width: 64
  prompt_length: 64
  group_by: shape
  pixel_dtype: uint8
batch_size: 2
