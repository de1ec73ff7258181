"""The transformers Trainer, fed by a pipeline."""

import copy
import json
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, EvalLoopOutput, get_last_checkpoint

from oneshape.collators.layouts import LOSS_WEIGHTS, WEIGHT, layout_with_targets
from oneshape.core.errors import ConfigError, PositionError
from oneshape.sharding.loaders.progress import BatchSource
from oneshape.sharding.loaders.xla_loader import XlaLoader
from oneshape.sharding.models.forward import packed_forward
from oneshape.sharding.models.limits import is_causal
from oneshape.sharding.models.registry import stock_model
from oneshape.sharding.packed.on_torch import TORCH, Tensors

POSITION_FILE = "oneshape_position.json"
_WRAPPED = "_orig_module"
"""What torch_xla's FSDP on SPMD calls the module inside it."""
_REFERENCE = ("ref_chosen_logps", "ref_rejected_logps")


class PackedTrainer(Trainer):
    """A Trainer whose one epoch is the whole pipeline, which sets the batch size and the epochs.

    The loss is the cross entropy for each loss token of the optimiser step, over all ranks and microbatches. For
    preference pairs it is the DPO loss for each pair, times the batch's `weight` if it has one. A mixture of experts
    adds its load-balancing loss in training.

    Args:
        pipe: The whole pipeline, not a shard.
        eval_pipe: The validation pipeline, or a dict of several by name.
        ref_model: DPO's reference, unless the batches have `ref_chosen_logps` and `ref_rejected_logps`. By default it
            is a PEFT model with its adapters off, or else a frozen copy of the model as it is given.
        beta: How tightly DPO holds the model to the reference.
        **arguments: Those of the Trainer, such as `model` and `args`.
    """

    loss_is_scaled_for_ga = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for other in cls.__mro__:
            if other is Trainer or issubclass(other, PackedTrainer) or "compute_loss" not in vars(other):
                continue
            if issubclass(other, Trainer) or cls.__mro__.index(other) > cls.__mro__.index(PackedTrainer):
                raise ConfigError(
                    f"{cls.__name__} mixes PackedTrainer with {other.__name__}, and one's loss would replace the "
                    "other's. Use PackedTrainer alone, which has the DPO loss for pairs, or subclass it and write "
                    "compute_loss with packed_forward."
                )

    def __init__(
        self,
        *,
        pipe: BatchSource,
        eval_pipe: BatchSource | dict[str, BatchSource] | None = None,
        ref_model: torch.nn.Module | None = None,
        beta: float = 0.1,
        **arguments: Any,
    ) -> None:
        unused = ["train_dataset", "compute_loss_func", *([] if eval_pipe is None else ["eval_dataset"])]
        unused += ["data_collator"] if arguments.get("eval_dataset") is None else []
        if given := [name for name in unused if arguments.get(name) is not None]:
            raise ConfigError(f"found {given[0]}, which PackedTrainer would not use. Leave it out.")
        super().__init__(**arguments | ({} if eval_pipe is None else {"eval_dataset": eval_pipe}))
        self.pipe, self.beta, self.ref_model = pipe, beta, ref_model
        self._position: dict[str, Any] | None = None
        self._check_arguments(len(pipe))
        held = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        validation = [each for each in held if hasattr(each, "position")]
        self._check_pipe(pipe)
        for each in validation:
            self._check_pipe(each, validation=True)
        if any("pair_mask" in each.spec and not each.spec.keys() >= set(_REFERENCE) for each in [pipe, *validation]):
            if ref_model is None and not hasattr(self.model, "disable_adapter"):
                self.ref_model = copy.deepcopy(self.model)
        elif ref_model is not None:
            raise ConfigError(
                "found a ref_model, but no pairs that lack the reference's log-probabilities. Leave it out."
            )
        if self.ref_model is not None:
            self._move_model_to_device(self.ref_model, self.args.device)
            self.ref_model.requires_grad_(False).eval()

    def train(self, resume_from_checkpoint: str | bool | None = None, **arguments: Any) -> Any:
        """As the Trainer's. A checkpoint of other data, another batch size or another accumulation is refused."""
        checkpoint, self._position = resume_from_checkpoint, None
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        if checkpoint:
            path = Path(str(checkpoint), POSITION_FILE)
            if not path.is_file():
                raise PositionError(
                    f"{path} is missing, so the checkpoint's place in the data is not known. "
                    "To start a new run from its weights, load them with from_pretrained."
                )
            saved = json.loads(path.read_text())
            self._position = saved["position"]
            steps = len(self.get_train_dataloader())
            # The Trainer's schedule counts steps, so a step must still be as large.
            if saved["step_size"] != self._step_size():
                raise ConfigError(f"the checkpoint was trained with {saved['step_size']}. Resume with the same.")
            self._check_arguments(steps)
        return super().train(resume_from_checkpoint, **arguments)

    def get_train_dataloader(self) -> XlaLoader:
        """At the checkpoint's position, if there is one. A callback may call its `set_weights`."""
        loader = self._loader(self.pipe)
        if self._position is not None:
            loader.load_state_dict(self._position)
        return loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        chosen = self.eval_dataset[chosen] if isinstance(chosen, str) else chosen
        if not hasattr(chosen, "position"):
            return super().get_eval_dataloader(eval_dataset)
        self._check_pipe(chosen, validation=True)
        return self._loader(chosen)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Tensors], num_batches: int, device: torch.device
    ) -> tuple[list[Tensors], torch.Tensor]:
        """The microbatches of an optimiser step, and their loss tokens or pairs over all ranks."""
        batches = list(islice(epoch_iterator, num_batches))
        self._microbatch = 0
        return batches, self._over_ranks(torch.stack([_count(batch) for batch in batches]).sum())

    def training_step(self, model: torch.nn.Module, inputs: Tensors, num_items_in_batch: Any = None) -> torch.Tensor:
        if self.args.device.type == "xla":
            import torch_xla

            # XLA's seed moves on with every batch that is fetched, so the Trainer's saved one resumes to other dropout.
            place = [self.args.seed, self.args.process_index, self.state.global_step, self._microbatch]
            torch_xla.manual_seed(int(np.random.SeedSequence(place).generate_state(1)[0]))
        self._microbatch += 1
        return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self, model: torch.nn.Module, inputs: Tensors, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """This microbatch's share of the step's loss, whose gradient is then averaged over the ranks."""
        if "row_mask" not in inputs and not model.training:  # An eval_dataset that is no pipeline is not packed.
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        total, _, outputs = self._sums(model, inputs)
        if isinstance(getattr(outputs, "aux_loss", None), torch.Tensor):
            total = total + _balance_weight(stock_model(model)) * outputs.aux_loss * _count(inputs)
        if num_items_in_batch is None:
            loss = total / _count(inputs).clamp(min=1)
        else:
            loss = total * self.args.world_size / num_items_in_batch.clamp(min=1)
        return (loss, outputs) if return_outputs else loss

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """For a pipeline: the loss over all of it, and for pairs the share whose chosen side has the greater reward."""
        if not isinstance(dataloader, XlaLoader):
            return super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        self.model.eval()
        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()
        self.callback_handler.eval_dataloader = dataloader
        sums = torch.zeros(4).to(self.args.device)
        for batch in dataloader:
            with torch.no_grad(), self.accelerator.autocast():
                total, wins = self._sums(self.model, batch)[:2]
            sums += torch.stack([total, wins, _count(batch), batch["row_mask"].sum().float()])
            self.control: Any = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        loss, right, count, rows = self._over_ranks(sums).tolist()
        if not count:
            raise ConfigError("the validation pipeline has no token with a loss. Check its sources and labels.")
        metrics = {"loss": loss / count} | ({"reward_accuracy": right / count} if "pair_mask" in batch else {})
        named = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}
        return EvalLoopOutput(predictions=None, label_ids=None, metrics=named, num_samples=int(rows))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As the Trainer's. Under FSDP on SPMD that names the weights after the wrappers, and then cannot load them."""
        if (inner := getattr(self.model, _WRAPPED, None)) is None:
            return super().save_model(output_dir, _internal_call)
        weights = {key.replace(f"{_WRAPPED}.", ""): each.cpu() for key, each in inner.state_dict().items()}
        if self.args.should_save:
            folder = output_dir or self.args.output_dir
            inner.save_pretrained(folder, state_dict=weights)
            if self.processing_class is not None:
                self.processing_class.save_pretrained(folder)

    def _sums(self, model: torch.nn.Module, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor, Any]:
        """The batch's summed loss, the number of pairs that are ranked rightly, and the model's output."""
        if "pair_mask" not in batch:
            outputs = packed_forward(model, batch)
            total = TORCH.packed_loss(outputs.logits, batch, loss_tokens=1)
            return total, torch.zeros_like(total), outputs
        ref_chosen, ref_rejected = self._reference(batch)
        outputs = packed_forward(model, batch)
        chosen, rejected = TORCH.pair_log_probs(outputs.logits, batch)
        margins, real = self.beta * ((chosen - ref_chosen) - (rejected - ref_rejected)), batch["pair_mask"]
        losses = functional.softplus(-margins) * real * batch.get(WEIGHT, 1)
        return losses.sum(), ((margins > 0) & real).sum().float(), outputs

    def _reference(self, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        if all(key in batch for key in _REFERENCE):
            return batch[_REFERENCE[0]], batch[_REFERENCE[1]]
        model: Any = self.model if self.ref_model is None else self.ref_model
        if self.ref_model is None and not hasattr(model, "disable_adapter"):
            raise ConfigError("these pairs need a reference. Pass ref_model, or give the pipeline as eval_pipe.")
        without_adapters = model.disable_adapter() if self.ref_model is None else nullcontext()
        with torch.no_grad(), without_adapters, self.accelerator.autocast():
            return TORCH.pair_log_probs(packed_forward(model, batch).logits, batch)

    def _wrap_model(self, model: torch.nn.Module, training: bool = True, dataloader: Any = None) -> torch.nn.Module:
        wrapped = super()._wrap_model(model, training, dataloader)
        if training and self.is_fsdp_xla_enabled:
            # The Trainer puts this off until the model is sharded, and on XLA then leaves it out.
            self.create_optimizer(wrapped)
        return wrapped

    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        # from_pretrained turns on the Hub's kernels. Each train() and eval() picks them anew, which fails on XLA.
        stock = stock_model(model)
        if device.type == "xla" and stock.use_kernels:
            stock._kernels_device, stock.use_kernels = torch.device("cpu"), False
        super()._move_model_to_device(model, device)

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        # This is written first, so that a checkpoint that is otherwise whole never lacks it.
        if self.args.should_save:
            loader: Any = self.callback_handler.train_dataloader
            step, position = self.state.global_step, loader.state_dict()
            folder = Path(self._get_output_dir(trial=trial), f"{PREFIX_CHECKPOINT_DIR}-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / POSITION_FILE).write_text(json.dumps({"position": position, "step_size": self._step_size()}))
        super()._save_checkpoint(model, trial)

    def _loader(self, pipe: BatchSource) -> XlaLoader:
        # It does not go through accelerator.prepare, which would shard the rank's rows again.
        args = self.args
        if self.is_fsdp_xla_v2_enabled:
            from torch_xla.distributed.parallel_loader import MpDeviceLoader

            # The Trainer insists on this class, and leaves it one sharding, which would not fit all the arrays.
            kind = type("SpmdLoader", (XlaLoader, MpDeviceLoader), {"_parallel_loader_kwargs": {}})
            return kind(pipe, args.device, partition_spec=("fsdp",), worker_count=args.dataloader_num_workers)
        ranks = {} if args.device.type == "xla" else {"rank": args.process_index, "num_replicas": args.world_size}
        return XlaLoader(pipe, args.device, worker_count=args.dataloader_num_workers, **ranks)

    def _over_ranks(self, values: torch.Tensor) -> torch.Tensor:
        return values if self.args.world_size == 1 else self.accelerator.reduce(values, "sum")

    def _step_size(self) -> dict[str, int]:
        return {"batch_size": _rows(self.pipe), "gradient_accumulation_steps": self.args.gradient_accumulation_steps}

    def _check_arguments(self, steps: int) -> None:
        args = self.args
        if args.max_steps < 0:
            once = args.num_train_epochs <= 1 and steps < sys.maxsize
        else:
            once = (args.max_steps - 1) * args.gradient_accumulation_steps < steps
        if not once or args.ignore_data_skip:
            raise ConfigError(
                "the Trainer would repeat the pipeline's batches, or never end. Set epochs in the pipeline; pass "
                "num_train_epochs=1, or a max_steps that the pipeline covers; and leave ignore_data_skip off."
            )
        unserved = {
            "label_smoothing_factor": args.label_smoothing_factor,
            "auto_find_batch_size": args.auto_find_batch_size,
            "several GPUs in one process": args.n_gpu > 1,
            "load_best_model_at_end under SPMD": self.is_fsdp_xla_v2_enabled and args.load_best_model_at_end,
            "tensor, context or sequence parallelism": self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1,
        }
        if found := [name for name, is_set in unserved.items() if is_set]:
            raise ConfigError(
                f"PackedTrainer does not serve {found[0]}. Leave that out, or write a loop with XlaLoader."
            )

    def _check_pipe(self, pipe: BatchSource, *, validation: bool = False) -> None:
        layout, model = layout_with_targets(pipe.spec, ConfigError), stock_model(self.model)
        if getattr(pipe, "batch_size", _rows(pipe)) != _rows(pipe):
            raise ConfigError("found a shard, which would be sharded again. Pass the whole pipeline.")
        if validation and len(pipe) == sys.maxsize:
            raise ConfigError("the validation pipeline has no end. Give it one epoch, as split='validation' does.")
        if validation and self.compute_metrics is not None:
            raise ConfigError(
                "compute_metrics cannot read packed rows. Leave it out, or pass an unpacked eval_dataset."
            )
        if "pair_mask" in pipe.spec and LOSS_WEIGHTS in pipe.spec:
            raise ConfigError("the DPO loss takes no loss_weights. To weight a pair, list weight in example_fields.")
        if layout.predicts_next and not is_causal(model):
            raise ConfigError(
                f"{type(model).__name__} attends in both directions, so it would see the next token, which these "
                "labels ask it to predict. Train a causal model, or use the collator masked_lm."
            )


def _rows(pipe: BatchSource) -> int:
    return next(iter(pipe.spec.values())).shape[0]


def _count(batch: Tensors) -> torch.Tensor:
    """What the loss is a mean over: the batch's pairs, or else its loss tokens."""
    return (batch["pair_mask"].sum() if "pair_mask" in batch else TORCH.count_loss_tokens(batch)).float()


def _balance_weight(model: Any) -> float:
    """What the model's own loss multiplies its `aux_loss` by."""
    for holder in (model, model.config.get_text_config()):
        for name in ("router_aux_loss_coef", "aux_loss_coef"):
            if hasattr(holder, name):
                return float(getattr(holder, name))
    raise ConfigError(f"{type(model).__name__} gives an aux_loss, but no router_aux_loss_coef says what it weighs.")
