"""The folder that stores a model: model.json and weights.safetensors.

The weights are the model's `state_dict`, under "network." and "crf.", which an ensemble has under "folds.0." and so on.
Nothing is pickled, so opening a model runs no code.

What an earlier format version stored is brought up to the current one in memory. The files are left as they are.
"""

import json
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from densefield.images.atomic import atomic_write, write_together
from densefield.model.config import FORMAT_VERSION, ModelConfig

DESCRIPTION_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
# What `train` writes beside a model. Each describes that model alone, and must go when another takes its place.
RUN_FILES = (
    CHECKPOINT_FILE,
    "training.json",
    "history.csv",
    "curves.png",
    "crf.csv",
    "crf.png",
    "test_metrics.csv",
    "report.html",
)

_CHECKSUM = "crc32"
_CONFIG = TypeAdapter(ModelConfig)
_VERSION_1_NAMES = (
    (r"network\.encoder\.(\d+)\.", r"network.encoder.stages.\1.1."),
    (r"network\.decoder\.(\d+)\.", r"network.decoder.blocks.\1."),
    (r"network\.narrowers\.(\d+)\.", r"network.decoder.upsamplers.\1.project."),
    (r"network\.head\.", "network.head.0."),
)

_Value = TypeVar("_Value")


def save_model(folder: Path, description: ModelConfig, weights: Mapping[str, Tensor]) -> None:
    """Write or update the model of a run, in a folder whose lock the caller holds."""
    path = folder / DESCRIPTION_FILE
    content = _config_bytes(description)
    if not path.exists() or path.read_bytes() != content:
        # A kill between the two writes must not leave another model's weights under this description.
        (folder / WEIGHTS_FILE).unlink(missing_ok=True)
        with atomic_write(path) as temporary:
            temporary.write_bytes(content)
    write_tensors(folder / WEIGHTS_FILE, weights)


def holds_model(folder: Path) -> bool:
    """Whether this is a model's or a run's folder, in which the files of those names are densefield's."""
    has_model = (folder / DESCRIPTION_FILE).exists() and (folder / WEIGHTS_FILE).exists()
    return has_model or (folder / CHECKPOINT_FILE).exists()


def export_model(folder: Path, config: ModelConfig, weights: Mapping[str, Tensor], *, overwrite: bool) -> None:
    """Write a model that belongs to no run. With `overwrite`, it replaces the model or the run in `folder`."""
    from densefield.outputs.checks import check_outputs
    from densefield.outputs.ledger import Ledger
    from densefield.outputs.locks import locked  # which imports asyncio

    if _holds_nan(weights):
        raise ValueError("The model's weights hold NaN, so it could not be loaded again. Nothing was saved.")
    paths = [folder / name for name in (DESCRIPTION_FILE, WEIGHTS_FILE, *RUN_FILES)]
    ledger = None if holds_model(folder) else Ledger(folder)
    check_outputs(paths, inputs=(), overwrite=True, ledger=ledger)
    with locked(folder):
        existing = [path for path in paths if path.exists()]
        if existing and not overwrite:
            raise FileExistsError(
                f"{folder} already holds a model or a run: there is {existing[0].name}. Pass overwrite=True to "
                "replace it, or choose another folder."
            )
        for name in RUN_FILES:  # first, so that a kill cannot leave them beside the new model
            (folder / name).unlink(missing_ok=True)
        write_together(
            {
                folder / DESCRIPTION_FILE: lambda path: path.write_bytes(_config_bytes(config)),
                folder / WEIGHTS_FILE: lambda path: path.write_bytes(_tensor_bytes(weights, {})),
            }
        )


def read_config(folder: Path) -> tuple[ModelConfig, int]:
    """Return the model's configuration, and the format version in which the folder was written."""
    for name in (DESCRIPTION_FILE, WEIGHTS_FILE):
        if not (folder / name).is_file():
            raise FileNotFoundError(
                f"{folder} holds no trained model: {name} is missing. Give the --out folder of "
                "`densefield train`; if that run was stopped early, finish it with --resume."
            )
    with reading(folder / DESCRIPTION_FILE):
        content = json.loads((folder / DESCRIPTION_FILE).read_bytes())
        return _CONFIG.validate_python(current_description(content)), stored_version(content)


def read_weights(folder: Path, version: int, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the stored weights, which must have the names and shapes of those in `like`."""
    with reading(folder / WEIGHTS_FILE):
        stored, _ = read_tensors(folder / WEIGHTS_FILE)
        weights = current_names(stored, version)
        if _shapes(weights) != _shapes(like):
            raise ValueError(f"its weights are not those of the network in {DESCRIPTION_FILE}. Copy both from one run")
    return weights


def identity(config: ModelConfig, weights: Mapping[str, Tensor]) -> str:
    """Return a text that two models share only if their configurations and weights are the same."""
    return f"{zlib.crc32(_CONFIG.dump_json(config))} {_checksum(weights)}"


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
    except (TypeError, AttributeError) as error:
        raise ValueError(f"Cannot open {path}, which is damaged: it does not hold what `train` wrote.") from error
    except (ValueError, RuntimeError, SafetensorError) as error:
        raise ValueError(f"Cannot open {path}: {error}.") from error


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with atomic_write(path) as temporary:
        temporary.write_bytes(_tensor_bytes(tensors, metadata or {}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the file's tensors and its metadata. A file that another program wrote has no checksum to verify."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (it is not a dict)
    if _CHECKSUM in metadata and metadata[_CHECKSUM] != _checksum(tensors):
        raise ValueError("it is damaged, as its numbers do not match their checksum. Copy it again")
    if _holds_nan(tensors):
        raise ValueError("it is damaged, as it holds NaN. Copy it again")
    return tensors, metadata


def stored_version(content: Mapping[str, Any]) -> int:
    """Return the format version of a stored description, and refuse one that this release cannot read."""
    version: int = content["format_version"]
    if version < 1:
        raise ValueError(f"it is damaged, as no format has the version {version}")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, and this densefield reads up to {FORMAT_VERSION}. Upgrade densefield"
        )
    return version


def current_description(content: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a model.json as the current format version would store it."""
    if stored_version(content) > 1:  # the keys that version 3 added have defaults
        return content | {"format_version": FORMAT_VERSION}
    # Version 1 had a single network, so it did not store these choices.
    network = content["network"] | {
        "axes": len(content["patch_size"]),
        "levels": len(content["network"]["filters"]),
        "encoder": "unet",
        "decoder": "unet",
        "activation": "leaky-relu",
        "pooling": "max",
        "upsampling": "nearest",
    }
    return content | {"format_version": FORMAT_VERSION, "network": network}


def current_names(named: Mapping[str, _Value], version: int) -> dict[str, _Value]:
    """Rename whatever is keyed by a parameter's name."""
    if version == 1:
        for old, new in _VERSION_1_NAMES:
            named = {re.sub(old, new, name): value for name, value in named.items()}
    return dict(named)


def _config_bytes(config: ModelConfig) -> bytes:
    return _CONFIG.dump_json(config, indent=2) + b"\n"


def _tensor_bytes(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    stored = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    return save(stored, {**metadata, _CHECKSUM: _checksum(stored)})


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name in sorted(tensors):
        as_bytes = tensors[name].detach().cpu().reshape(-1).view(torch.uint8)
        checksum = zlib.crc32(as_bytes.numpy().data, checksum)
    return str(checksum)


def _holds_nan(tensors: Mapping[str, Tensor]) -> bool:
    return any(tensor.isnan().any() for tensor in tensors.values())


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
