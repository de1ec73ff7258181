"""Trains a small stock Llama on packed text, with one replica on every device that torch_xla finds.

python examples/train_torch_xla.py configs/torch_xla.yaml [DATA]
"""

import argparse
from pathlib import Path

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
import torch_xla.runtime as xr
from transformers import LlamaConfig, LlamaForCausalLM

import oneshape
from oneshape.sharding.xla import XlaLoader, packed_forward, packed_loss


def train(index, config, overrides):
    device = torch_xla.device()
    pipe = oneshape.Pipeline.from_config(config, **overrides)
    loader = XlaLoader(pipe, device)

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(pipe.tokenizer), **sizes)).to(device)
    xm.broadcast_master_param(model)
    optimizer = adamw(model, lr=3e-3)
    torch_xla.sync()

    metrics.clear_counters()
    for batch in loader:
        optimizer.zero_grad()
        logits = packed_forward(model, batch).logits
        loss = packed_loss(logits, batch)
        del logits  # or the step would have to return them
        loss.backward()
        xm.optimizer_step(optimizer)
        # Every step computes the mean, printed or not: a step that computed more would be another graph.
        mean = xm.all_reduce(xm.REDUCE_SUM, loss.detach(), scale=1 / xr.world_size())
        if loader.step % 10 == 1 or loader.step == len(loader):
            xm.add_step_closure(report, (loader.step, len(loader), mean))
    xm.master_print(f"compilations: {metrics.counter_value('UncachedCompile')}")


def adamw(model, lr):
    """AdamW with its state in place. Left to itself it makes that in the first step, which then compiles apart."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, capturable=True)
    for parameter in model.parameters():
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": parameter.new_zeros(()), **moments}
    return optimizer


def report(step, steps, loss):
    xm.master_print(f"step {step}/{steps}  loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config")
    parser.add_argument("data", nargs="?", help="a file, folder, glob or URL to train on, in place of the config's")
    args = parser.parse_args()
    data = args.data if not args.data or "://" in args.data else str(Path(args.data).absolute())
    torch_xla.launch(train, args=(args.config, {"sources": [{"path": data}]} if data else {}))
