"""Brings what an earlier format version stored up to the current one, in memory. The files are left as they are."""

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

from densefield.images.atomic import atomic_write
from densefield.model.config import FORMAT_VERSION, ModelConfig

_Value = TypeVar("_Value")

_VERSION_1_NAMES = (
    (r"network\.encoder\.(\d+)\.", r"network.encoder.stages.\1.1."),
    (r"network\.decoder\.(\d+)\.", r"network.decoder.blocks.\1."),
    (r"network\.narrowers\.(\d+)\.", r"network.decoder.upsamplers.\1.project."),
    (r"network\.head\.", "network.head.0."),
)


def stored_version(content: Mapping[str, Any]) -> int:
    version: int = content["format_version"]
    if version < 1:
        raise ValueError(f"it is damaged, as no format has the version {version}")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, and this densefield reads up to {FORMAT_VERSION}. Upgrade densefield"
        )
    return version


def current_description(content: dict[str, Any]) -> dict[str, Any]:
    if stored_version(content) == FORMAT_VERSION:
        return content
    # Version 1 had one network, and these were its only ways.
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
    for old, new in _VERSION_1_NAMES if version == 1 else ():
        named = {re.sub(old, new, name): value for name, value in named.items()}
    return dict(named)


DESCRIPTION_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"

_CHECKSUM = "crc32"
_DESCRIPTION = TypeAdapter(ModelConfig)


def save_model(folder: Path, description: ModelConfig, weights: Mapping[str, Tensor]) -> None:
    path, content = folder / DESCRIPTION_FILE, _DESCRIPTION.dump_json(description, indent=2) + b"\n"
    if not path.exists() or path.read_bytes() != content:
        # A kill between the two writes must not leave another model's weights under this description.
        (folder / WEIGHTS_FILE).unlink(missing_ok=True)
        with atomic_write(path) as temporary:
            temporary.write_bytes(content)
    write_tensors(folder / WEIGHTS_FILE, weights)


def read_config(folder: Path) -> tuple[ModelConfig, int]:
    """With the format version in which the folder was written."""
    for name in (DESCRIPTION_FILE, WEIGHTS_FILE):
        if not (folder / name).is_file():
            raise FileNotFoundError(
                f"{folder} holds no trained model: {name} is missing. Give the --out folder of "
                "`densefield train`; if that run was stopped early, finish it with --resume."
            )
    with reading(folder / DESCRIPTION_FILE):
        content = json.loads((folder / DESCRIPTION_FILE).read_bytes())
        return _DESCRIPTION.validate_python(current_description(content)), stored_version(content)


def read_weights(folder: Path, version: int, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """They must have the names and shapes of `like`."""
    with reading(folder / WEIGHTS_FILE):
        stored, _ = read_tensors(folder / WEIGHTS_FILE)
        weights = current_names(stored, version)
        if _shapes(weights) != _shapes(like):
            raise ValueError(f"its weights are not those of the network in {DESCRIPTION_FILE}. Copy both from one run")
    return weights


def identity(config: ModelConfig, weights: Mapping[str, Tensor]) -> str:
    """The same for two models only if their configurations and weights are."""
    return f"{zlib.crc32(_DESCRIPTION.dump_json(config))} {_checksum(weights)}"


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    stored = {name: value.cpu().contiguous() for name, value in tensors.items()}
    with atomic_write(path) as temporary:
        temporary.write_bytes(save(stored, {**(metadata or {}), _CHECKSUM: _checksum(stored)}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """With the file's metadata. A file that another program wrote has no checksum."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (it is not a dict)
    if _CHECKSUM in metadata and metadata[_CHECKSUM] != _checksum(tensors):
        raise ValueError("it is damaged, as its numbers do not match their checksum. Copy it again")
    if any(tensor.isnan().any() for tensor in tensors.values()):
        raise ValueError("it is damaged, as it holds NaN. Copy it again")
    return tensors, metadata


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].detach().cpu().reshape(-1).view(torch.uint8).numpy().data, checksum)
    return str(checksum)


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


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
