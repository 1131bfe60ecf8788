"""A model that tasks can carry to another process, where it is loaded once."""

import logging
from pathlib import Path
from threading import Lock
from typing import Any

from densefield.model.model import Model, load
from densefield.model.storage import identity

_log = logging.getLogger("distributed.worker.densefield")  # under the worker's own, so that its log shows it
_lock = Lock()
_loaded: dict[tuple[str, str | None], Model] = {}


class SharedModel:
    """A model whose pickle holds its folder, and not its weights. A worker loads it onto `device`."""

    def __init__(self, model: Model, folder: Path, device: str | None) -> None:
        self.identity = identity(model.description, model.state_dict())
        self._folder = folder.absolute()
        self._device = device
        self._model: Model | None = model

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": None}

    def get(self) -> Model:
        """Return the model. In another process, the first call loads it."""
        if self._model is not None:
            return self._model
        with _lock:
            key = (self.identity, self._device)
            if key not in _loaded:
                _loaded.clear()  # a worker can outlive many jobs
                model = load(self._folder, device=self._device)
                if identity(model.description, model.state_dict()) != self.identity:
                    raise ValueError(
                        f"The model in {self._folder} has changed since this job began. Let its training end, or "
                        "predict with a copy of it."
                    )
                _log.info("Loaded the model in %s", self._folder)
                _loaded[key] = model
            return _loaded[key]
