# Audio files and transcripts. Paths are relative to this file.
sources:
  - path: data/speech.jsonl
    language: en  # of the records that name none
    task: transcribe
processor: openai/whisper-tiny
collator: {name: whisper, length: 128}
batch_size: 2
