sources: [labelled.jsonl]
collator: {name: 'own_family:Labelled', length: 16, max_segments: 3}
on_error: skip
validation: {holdout: 0.3}
batch_size: 2
epochs: 2
seed: 7
cache: cache
