# Keys that replace those of base.yaml.
documents: {}
wrapped: {collator: {length: 16, wrap: true}}
paragraphs: {sources: [{path: paragraphs.txt, document: paragraph}]}
table: {sources: [table.csv]}
questions: {sources: [questions.jsonl]}
continuations: {sources: [continuations.jsonl]}
instructions: {sources: [instructions.jsonl]}
prompts: {sources: [{path: questions.jsonl, generation_prompt: true}]}
translations: {sources: [questions.jsonl], collator: {name: llama, length: 128, target_length: 64}}
chats: {sources: [chats.jsonl]}
last answers: {sources: [{path: chats.jsonl, loss_on: last}]}
reasoning: {sources: [reasoning.jsonl], tokenizer: {name: bytes, chat_template: thinking.jinja}}
pairs: {sources: [pairs.jsonl], collator: {name: preference, length: 256}}
ids: {sources: [ids.jsonl]}
weights: {sources: [{path: weights.jsonl, keep_columns: [id]}], collator: {length: 32, loss_weights: true}}
