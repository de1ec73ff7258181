sources:
- {path: captions.jsonl, resize: fit, max_video_frames: 5}
tokenizer: bytes
collator: {name: open_sora_plan, max_frames: 5, max_height: 16, max_width: 32, prompt_length: 48, group_by: shape}
batch_size: 1
epochs: 3
seed: 7
cache: cache
