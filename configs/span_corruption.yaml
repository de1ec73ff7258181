# T5's pre-training, from plain text. Paths are relative to this file.
sources: [data/text.jsonl]
tokenizer: google-t5/t5-small  # gives the sentinels <extra_id_0>, <extra_id_1>, ...
collator: {name: seq2seq, length: 512, target_length: 114, span_corruption: {}}
batch_size: 4
