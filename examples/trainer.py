"""Trains a small stock Llama with the transformers Trainer, on every device that torch_xla finds.

python examples/trainer.py configs/torch_xla.yaml OUTPUT_FOLDER [--resume]
"""

import argparse

from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

import oneshape
from oneshape.sharding.xla import PackedTrainer


def main(index, config, output, resume):
    pipe = oneshape.Pipeline.from_config(config)
    args = TrainingArguments(
        output, num_train_epochs=1, learning_rate=3e-3, optim="adamw_torch", logging_steps=10, save_steps=50
    )
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model_config = LlamaConfig(vocab_size=len(pipe.tokenizer), **sizes)
    # model_init runs under the Trainer's seed, so every replica starts from the same weights.
    PackedTrainer(pipe=pipe, model_init=lambda: LlamaForCausalLM(model_config), args=args).train(resume)


if __name__ == "__main__":
    import torch_xla

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config")
    parser.add_argument("output")
    parser.add_argument("--resume", action="store_true", help="continue from the last checkpoint in the output folder")
    options = parser.parse_args()
    torch_xla.launch(main, args=(options.config, options.output, options.resume))
