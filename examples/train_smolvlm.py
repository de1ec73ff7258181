"""Fine-tunes the released SmolVLM on chats with image files, with one replica on every device that torch_xla finds.

python examples/train_smolvlm.py configs/data/image_chats.jsonl OUTPUT_FOLDER [--model NAME] [--epochs N]
"""

import argparse

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
import torch_xla.runtime as xr
from train_torch_xla import adamw, report
from transformers import AutoModelForImageTextToText

import oneshape
from oneshape.sharding.xla import XlaLoader, packed_forward, packed_loss


def train(index, data, output, name, epochs):
    # One tile for each image and one row for each device, so that a CPU can run it. A TPU has room for more of both.
    config = {
        "sources": [data],
        "processor": {"name": name, "images_kwargs": {"do_image_splitting": False}},
        "collator": {"name": "supervised", "length": 256, "max_tiles": 2},
        "batch_size": xr.world_size(),
        "epochs": epochs,
    }
    loader = XlaLoader(oneshape.Pipeline.from_config(config))

    model = AutoModelForImageTextToText.from_pretrained(name, dtype="float32", use_kernels=False)
    model.to(loader.device).train().tie_weights()
    model.activation_checkpointing_enable()
    optimizer = adamw(model, lr=2e-5)
    torch_xla.sync()

    metrics.clear_counters()
    for batch in loader:
        optimizer.zero_grad()
        loss = packed_loss(packed_forward(model, batch).logits, batch)
        loss.backward()
        xm.optimizer_step(optimizer)
        mean = xm.all_reduce(xm.REDUCE_SUM, loss.detach(), scale=1 / xr.world_size())
        xm.add_step_closure(report, (loader.step, len(loader), mean))
    xm.master_print(f"compilations: {metrics.counter_value('UncachedCompile')}")
    if xm.is_master_ordinal(local=False):
        model.cpu().tie_weights()
        model.save_pretrained(output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a file, folder, glob or URL of chats")
    parser.add_argument("output")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    torch_xla.launch(train, args=(args.data, args.output, args.model, args.epochs))
