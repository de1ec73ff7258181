"""Every part of MaxText that oneshape calls or replaces. All that a program needs are looked up before it starts."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from oneshape.adapters.seams import MAXTEXT, TUNIX

_TRAINERS = "maxtext.trainers"
_POST = f"{_TRAINERS}.post_train"
# Each is its module, its path in there, and the parameters by which oneshape calls it or is called.
_ALWAYS = {
    "settings": "maxtext.configs.pyconfig _initialize_pydantic argv",
    "prepared_settings": "maxtext.configs.pyconfig _prepare_for_pydantic",
    "iterators": "maxtext.input_pipeline.input_pipeline_interface create_data_iterator config mesh",
    "sharding": "maxtext.utils.sharding get_input_data_sharding config mesh rules",
    "stop": "maxtext.utils.exceptions StopTraining",
    "tokenizers": "maxtext.utils.globals HF_IDS",
    "configs": "maxtext.utils.globals MAXTEXT_CONFIGS_DIR",
}
_ON_TUNIX = {"loop": "tunix.sft.peft_trainer PeftTrainer.train self train_ds eval_ds"}
_HOOKS = _ON_TUNIX | {"hooks_iterators": f"{_POST}.hooks create_data_iterator"}
_PROGRAMS = {
    "pre_train": {
        "main": f"{_TRAINERS}.pre_train.train main",
        "first_step": f"{_TRAINERS}.pre_train.train get_first_step",
        "ramp": "maxtext.utils.train_utils create_rampup_manager",
        "emergency_save": "maxtext.common.emergency_checkpointing save checkpoint_manager step",
        "snapshot_iterator": "maxtext.common.snapshotting _elastic_iterator data_iterator",
        "shaped_batch": "maxtext.utils.maxtext_utils get_shaped_batch config batch_sharding is_eval",
        "placeholder": "maxtext.multimodal.processor_gemma3 GEMMA_TOKEN_PLACEHOLDER",
        "image_tokens": "maxtext.multimodal.processor_gemma3 GEMMA_NUM_PLACEHOLDER_TOKENS_PER_IMAGE",
    },
    "sft": _HOOKS | {"main": f"{_POST}.sft.train_sft main"},
    "dpo": _HOOKS | {"main": f"{_POST}.dpo.train_dpo main"},
    "distill": _ON_TUNIX | {"main": f"{_POST}.distillation.train_distill main"},
}


class Seams:
    """Those of one program, by their names above. Indexing gives what MaxText itself has there."""

    def __init__(self, program: str) -> None:
        self._program, self._places, self._stock = program, dict[str, tuple[Any, str]](), dict[str, Any]()
        MAXTEXT.module("maxtext")
        MAXTEXT.check_version()
        if program != "pre_train":
            TUNIX.module("tunix")
        for name, seam in (_ALWAYS | _PROGRAMS[program]).items():
            module, path, *parameters = seam.split()
            trainer = TUNIX if module.startswith("tunix") else MAXTEXT
            found = trainer.module(module)
            for attribute in path.split("."):
                self._places[name], found = (found, attribute), trainer.require(found, attribute)
            if lacking := [each for each in parameters if each not in inspect.signature(found).parameters]:
                raise trainer.lacks(f"the parameter {lacking[0]} of {module}.{path}")
            self._stock[name] = found
        self.file: str = self._places["main"][0].__file__

    def __getitem__(self, name: str) -> Any:
        return self._stock[name]

    def __contains__(self, name: str) -> bool:
        return name in self._stock

    def replaced(self, name: str, value: Any) -> AbstractContextManager[None]:
        """Puts something else there for a while."""
        return MAXTEXT.replaced(*self._places[name], value)

    def with_base_file(self, arguments: Sequence[str]) -> list[str]:
        """The arguments. Distillation takes the first for its YAML file, whatever it is."""
        if self._program != "distill" or arguments[0].endswith((".yml", ".yaml")):
            return list(arguments)
        return [str(Path(self["configs"], "post_train", "distillation.yml")), *arguments]
