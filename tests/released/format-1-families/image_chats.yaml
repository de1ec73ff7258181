sources:
- path: [image_chats.jsonl, video_chats.jsonl]
processor:
  name: ./processors/qwen2vl
  images_kwargs:
    size: {shortest_edge: 784, longest_edge: 3136}
  videos_kwargs:
    size: {shortest_edge: 784, longest_edge: 3136}
collator: {name: qwen2vl, length: 192, max_patches: 32, max_video_patches: 32}
batch_size: 1
epochs: 3
seed: 7
cache: cache
