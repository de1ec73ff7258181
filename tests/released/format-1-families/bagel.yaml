sources: [bagel.jsonl]
collator: {name: bagel, length: 64, max_patches: 16, max_images: 2, max_height: 8, max_width: 8, vit_patch_size: 4,
  vae_image_downsample: 4, bos_id: 1, eos_id: 2, vision_start_token_id: 3, vision_end_token_id: 4}
packing: none
batch_size: 1
epochs: 3
seed: 7
cache: cache
