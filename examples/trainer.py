"""Feeds packed batches to the transformers Trainer, on torch_xla or any other device. Copy PackedTrainer as it is.

python examples/trainer.py configs/torch_xla.yaml OUTPUT_FOLDER [--resume]
"""

import argparse
import json
from pathlib import Path

from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import oneshape
from oneshape.sharding.xla import XlaLoader, model_inputs, packed_loss

POSITION_FILE = "oneshape_position.json"


class PackedTrainer(Trainer):
    """A data-parallel Trainer whose one epoch is the whole pipeline, which sets the batch size and the epochs."""

    loss_is_scaled_for_ga = True

    def __init__(self, *, pipe, **arguments):
        super().__init__(**arguments)
        self.pipe = pipe
        self.add_callback(SavePosition(pipe))
        args = self.args
        once = (
            args.num_train_epochs == 1 if args.max_steps < 0 else batches_before(args.max_steps - 1, args) < len(pipe)
        )
        if not once or args.ignore_data_skip:
            raise ValueError(
                "the Trainer would repeat the pipeline's batches. Set epochs in the pipeline's configuration; "
                "pass num_train_epochs=1, or a max_steps that the pipeline covers; and leave ignore_data_skip off."
            )

    def train(self, resume_from_checkpoint=None, **arguments):
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        if checkpoint:
            saved = json.loads(Path(checkpoint, POSITION_FILE).read_text())
            self.pipe.resume(saved["position"])  # Refuses other data or options.
            # The Trainer finds its place by counting steps, so a step must still be as large.
            if saved["step_size"] != step_size(self.pipe, self.args):
                raise ValueError(f"the checkpoint was trained with {saved['step_size']}. Resume with the same.")
        return super().train(resume_from_checkpoint, **arguments)

    def get_train_dataloader(self):
        return self.get_resumed_dataloader(None, 0)

    def get_resumed_dataloader(self, dataloader, num_batches):
        # Neither loader goes through accelerator.prepare, which would shard the rank's rows again.
        args = self.args
        rest = self.pipe.resume(self.pipe.position(num_batches))
        if args.device.type == "xla":
            return XlaLoader(rest, args.device)
        mine = rest.shard(args.process_index, args.world_size)
        return DataLoader(mine, batch_size=None, num_workers=args.dataloader_num_workers)

    def get_batch_samples(self, epoch_iterator, num_batches, device):
        # The plan knows the loss tokens of all ranks and microbatches, so the ranks need not ask each other.
        first = batches_before(self.state.global_step, self.args)
        steps = range(first, min(first + num_batches, len(self.pipe)))
        return [next(epoch_iterator) for _ in steps], sum(self.pipe.loss_tokens(step) for step in steps)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        if not model.training:  # An eval_dataset is the Trainer's own affair, and is not packed.
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        outputs = model(**model_inputs(inputs, model))
        # Gradients are summed over microbatches and averaged over ranks.
        loss = packed_loss(outputs.logits, inputs, loss_tokens=num_items_in_batch / self.args.world_size)
        return (loss, outputs) if return_outputs else loss


class SavePosition(TrainerCallback):
    """Writes the pipeline's position into each checkpoint."""

    def __init__(self, pipe):
        self.pipe = pipe

    def on_save(self, args, state, control, **_):
        if args.should_save:
            position = self.pipe.position(min(batches_before(state.global_step, args), len(self.pipe)))
            saved = {"position": position, "step_size": step_size(self.pipe, args)}
            Path(args.output_dir, f"checkpoint-{state.global_step}", POSITION_FILE).write_text(json.dumps(saved))


def batches_before(optimizer_step, args):
    return optimizer_step * args.gradient_accumulation_steps


def step_size(pipe, args):
    return {"batch_size": pipe.batch_size, "gradient_accumulation_steps": args.gradient_accumulation_steps}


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
