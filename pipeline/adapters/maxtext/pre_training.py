"""MaxText's main trainer, with every kind of its checkpoints, and with resizing."""

import json
import logging
from contextlib import ExitStack
from typing import Any

import jax
from etils import epath

from oneshape.adapters.maxtext.feed import Feed
from oneshape.adapters.maxtext.forms import Form, Images
from oneshape.adapters.maxtext.job import Job, no_position
from oneshape.adapters.maxtext.seams import Seams
from oneshape.adapters.maxtext.settings import Data, is_elastic
from oneshape.adapters.seams import MAXTEXT
from oneshape.core.errors import ConfigError

logger = logging.getLogger("oneshape")

_POSITIONS = "oneshape_positions"


class PreTraining(Job):
    """The position is in an ordinary checkpoint, beside an emergency one, and in memory for a snapshot."""

    def __init__(self, data: Data, seams: Seams, stack: ExitStack) -> None:
        super().__init__(data, seams, stack)
        self._attempts: list[tuple[int, Feed]] = []
        self._replace("settings", self._validated)
        self._replace("prepared_settings", self._as_synthetic)
        # MaxText's ramp-up holds rows back in a buffer that no checkpoint has. The feed gives each step its rows.
        self._replace("ramp", lambda *_, **__: None)
        # This is called between restoring a checkpoint and compiling.
        self._replace("first_step", lambda *given: self._restored(seams["first_step"](*given)))
        self._replace("emergency_save", self._save_beside)
        self._replace("snapshot_iterator", lambda data_iterator: None)
        self._replace("shaped_batch", self._shaped_batch)

    def _as_synthetic(self, *given: Any, **named: Any) -> dict[str, Any]:
        """With any other data, MaxText would refuse to resize a job that packs, as its own iterator cannot."""
        keys = self._seams["prepared_settings"](*given, **named)
        return keys | ({"dataset_type": "synthetic", "grain_use_elastic_iterator": False} if is_elastic(keys) else {})

    def _validated(self, *given: Any, **named: Any) -> Any:
        settings = self._seams["settings"](*given, **named)
        if is_elastic(vars(settings)):
            settings.dataset_type, settings.grain_use_elastic_iterator = type(settings.dataset_type)("grain"), True
        return settings

    def _form(self, settings: Any) -> Form:
        if not settings.use_multimodal:
            return Form(settings)
        if not settings.model_name.startswith("gemma3"):
            raise ConfigError(f"MaxText's use_multimodal is supported for Gemma 3, not for {settings.model_name}.")
        return Images(settings, self._seams["placeholder"], self._seams["image_tokens"])

    def _shaped_batch(self, config: Any, batch_sharding: Any = None, is_eval: bool = False) -> dict[str, Any]:
        """What MaxText compiles its step for. Its own has one image in a row."""
        shaped = self._seams["shaped_batch"](config, batch_sharding=batch_sharding, is_eval=is_eval)
        if "images" in shaped:
            images = self._training.form.row_spec(self._whole)["images"].stacked(len(shaped["inputs"]))
            shaped["images"] = jax.ShapeDtypeStruct(images.shape, images.dtype, sharding=batch_sharding)
        return shaped

    def _restored(self, first_step: int) -> int:
        if self._settings is None:
            raise MAXTEXT.lacks("a call of input_pipeline_interface.create_data_iterator")
        position, path = self._training.restored, self._settings.load_full_state_path
        for first, feed in reversed(self._attempts):
            position = position or feed.position(first_step - first)
        if first_step and position is None and _has_local_checkpoints(self._settings):
            position = _read(self._file(first_step - 1))
        if first_step and position is None:
            if not path:
                raise no_position()
            checkpoint = epath.Path(path.rstrip("/").removesuffix("/items").removesuffix("/state"))
            position = _read(checkpoint / "iter" / "process_0.json")
            position = position or _read(checkpoint.parent.parent / _POSITIONS / f"{first_step - 1}.json")
            if position is None:
                logger.warning("load_full_state_path is of another pipeline: step %d begins the data.", first_step)
        self._begin(first_step, position)
        self._attempts.append((first_step, self._training))
        return first_step

    def _save_beside(self, checkpoint_manager: Any, step: int, *given: Any, **named: Any) -> Any:
        """These checkpoints hold the model alone, and may be on any host's disk. The position is written first."""
        if jax.process_index() == 0:
            (file := self._file(step)).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(self._position(step + 1)))
        return self._seams["emergency_save"](checkpoint_manager, step, *given, **named)

    def _file(self, step: int) -> epath.Path:
        return epath.Path(self._settings.base_output_directory, self._settings.run_name, _POSITIONS, f"{step}.json")


def _has_local_checkpoints(settings: Any) -> bool:
    return bool(settings.enable_emergency_checkpoint or settings.enable_multi_tier_checkpointing)


def _read(file: epath.Path) -> dict[str, Any] | None:
    state = json.loads(file.read_text()) if file.exists() else {}
    return state if {"rows", "sources"} <= state.keys() else None
