sources: [audio_chats.jsonl]
processor:
  name: ./processors/qwen3omni
  images_kwargs:
    size: {shortest_edge: 784, longest_edge: 3136}
  videos_kwargs:
    size: {shortest_edge: 784, longest_edge: 3136}
collator: {name: qwen3omni, length: 128, max_patches: 0, max_audios: 2, max_audio_frames: 200}
on_error: skip
batch_size: 1
epochs: 3
seed: 7
cache: cache
