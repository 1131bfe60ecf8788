"""A model as a folder of JSON and safetensors. Nothing here unpickles."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from densefield.images import atomic_write
from densefield.saved.description import Description
from densefield.saved.devices import choose_device
from densefield.saved.migration import current_description, current_names, stored_version
from densefield.saved.model import Model

DESCRIPTION_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"

_DESCRIPTION = TypeAdapter(Description)


def save_model(folder: Path, description: Description, weights: Mapping[str, Tensor]) -> None:
    path, content = folder / DESCRIPTION_FILE, _DESCRIPTION.dump_json(description, indent=2) + b"\n"
    if not path.exists() or path.read_bytes() != content:
        # A kill between the two writes must not leave another model's weights under this description.
        (folder / WEIGHTS_FILE).unlink(missing_ok=True)
        with atomic_write(path) as temporary:
            temporary.write_bytes(content)
    write_tensors(folder / WEIGHTS_FILE, weights)


def load(run: str | Path, *, device: str | torch.device | None = "cpu") -> Model:
    """Open the model that `train` left in the folder `run`. A `device` of None picks the fastest."""
    folder, target = Path(run), choose_device(device)
    for name in (DESCRIPTION_FILE, WEIGHTS_FILE):
        if not (folder / name).is_file():
            raise FileNotFoundError(
                f"{folder} holds no trained model: {name} is missing. Give the --out folder of "
                "`densefield train`; if that run was stopped early, finish it with --resume."
            )
    with reading(folder / DESCRIPTION_FILE):
        content = json.loads((folder / DESCRIPTION_FILE).read_bytes())
        model = build_model(_DESCRIPTION.validate_python(current_description(content)), seed=0)
    with reading(folder / WEIGHTS_FILE):
        model.load_state_dict(current_names(load_file(folder / WEIGHTS_FILE), stored_version(content)))
    return model.to(target).eval()


def build_model(description: Description, seed: int, *, pretrained: bool | str = False) -> Model:
    """A model with starting weights that depend on the seed alone. The caller's generator is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Model(description, pretrained=pretrained)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with atomic_write(path) as temporary:
        temporary.write_bytes(save({name: value.cpu().contiguous() for name, value in tensors.items()}, metadata))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a damaged file raises into one message that names it."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "content"
        raise ValueError(f"Cannot open {path}, which is damaged at {place}: {first['msg']}.") from error
    except KeyError as error:
        raise ValueError(f"Cannot open {path}, which is damaged: it lacks {error}.") from error
    except (ValueError, TypeError, RuntimeError, SafetensorError) as error:
        raise ValueError(f"Cannot open {path}: {error}.") from error
