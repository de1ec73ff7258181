# Fine-tuning T5: the encoder reads each prompt, and the decoder writes its answer. Paths are relative to this file.
sources: [data/sums.jsonl]
tokenizer: google-t5/t5-small
collator: {name: seq2seq, length: 64, target_length: 32}
batch_size: 2
