sources: [image_chats.jsonl]
processor: ./processor
collator: {name: auto, length: 256, max_tiles: 6, pixel_dtype: uint8}
packing: none
batch_size: 1
epochs: 2
seed: 7
cache: cache
