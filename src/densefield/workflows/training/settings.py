"""All the options of one run: from a preset, then a TOML file, then what the caller gives."""

import math
import tomllib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from densefield.architecture import FeatureLevel
from densefield.crf import Kernel
from densefield.workflows.training.options import CRFOptions, DataOptions, NetworkOptions, RunOptions
from densefield.workflows.training.presets import KERNEL_OPTIONS, PRESETS, preset_options

DEFAULT_MINUTES = 30.0
_IDLE_WITH = {
    "none": tuple(field.name for field in fields(CRFOptions) if field.name != "crf"),
    "spatial": ("appearance_weight", "position_sigma", "feature_sigma", "reference_gradient"),
}


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(DataOptions, CRFOptions, NetworkOptions, RunOptions):
    """`kernels` are any kernels, in place of the two that `crf`, the weights and the sigmas describe."""

    kernels: tuple[Kernel, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.spacing and (self.in_voxels or self.resize):
            raise ValueError("spacing cannot go with in_voxels or resize, which ignore it. Leave one out.")
        if self.crop and len(self.crop) != 2:
            raise ValueError(f"crop is {self.crop}; expected a height and a width.")
        self.check_pretrained(self.starting_weights)
        if self.kernels is not None:
            self._check_kernels(self.kernels)

    def _check_kernels(self, kernels: tuple[Kernel, ...]) -> None:
        if clashes := [name for name in KERNEL_OPTIONS if getattr(self, name) != getattr(CRFOptions, name)]:
            raise ValueError(f"kernels replaces {clashes[0]}: set it in each kernel.")
        if not kernels or self.crf == "none":
            raise ValueError('kernels needs at least one kernel, and cannot go with crf="none".')
        if any(kernel.reference == "features" for kernel in kernels) != bool(self.feature_level):
            raise ValueError('A kernel with reference "features" and an FL-CRF level, such as crf="e1", go together.')

    @property
    def feature_level(self) -> Any:
        return self.crf if self.crf in get_args(FeatureLevel) else None

    @property
    def starting_weights(self) -> bool | str:
        """What a network takes as `pretrained`."""
        return self.encoder_weights or self.pretrained

    @property
    def seconds(self) -> float:
        """The time limit, which is infinite when only steps are given."""
        if self.minutes is None:
            return math.inf if self.steps else 60 * DEFAULT_MINUTES
        return 60 * self.minutes


_SETTINGS = TypeAdapter(TrainingSettings)


def read_config(path: Path) -> dict[str, Any]:
    """A TOML file of options, named as in Python or as on the command line, in any letter case."""
    try:
        options = _plain(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        _check_names(options)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f'{path} is not valid TOML: {error}. Write lines like crf = "none" or seed = 1.') from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    if isinstance(options.get("encoder_weights"), str):
        options["encoder_weights"] = path.parent / options["encoder_weights"]
    return options


def parse_settings(given: Mapping[str, Any], base: TrainingSettings | None = None) -> TrainingSettings:
    """Check what is `given`, and fill in the rest from `base`, or else from the preset and the defaults."""
    _check_names(given)
    options = TrainingSettings.with_tuples(dict(given))
    if isinstance(file := options.get("encoder_weights"), str | Path):
        options["encoder_weights"] = str(Path(file).resolve())
    if options.get("kernels") and options.get("crf") in ("posterior", "intensity", "spatial"):
        raise ValueError(f"crf={options['crf']!r} and kernels both say what the CRF compares. Leave one out.")
    _warn_of_idle(options)
    if base is not None:
        options = vars(base) | options
    elif isinstance(name := options.get("preset"), str) and name in PRESETS:
        options = TrainingSettings.with_tuples(preset_options(name, options)) | options
    try:
        return _SETTINGS.validate_python(options)
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise first["ctx"]["error"] from None
        if first["type"] == "value_error":
            raise ValueError(f"{first['loc'][0]}: {first['ctx']['error']}") from None
        raise ValueError(f"{first['loc'][0]} is {first['input']!r}. {first['msg']}.") from None


def _warn_of_idle(given: Mapping[str, Any]) -> None:
    """Not an error, so that one command or file can serve every arm of a comparison."""
    idle = _IDLE_WITH.get(str(given.get("crf")), ())
    if named := [name for name in idle if given.get(name) not in (None, getattr(CRFOptions, name))]:
        warnings.warn(f"with crf={given['crf']!r}, these have no effect: {', '.join(named)}.", stacklevel=4)


def _check_names(given: Mapping[str, Any], kind: type = TrainingSettings) -> None:
    known = [field.name for field in fields(kind)]
    if unknown := sorted(given.keys() - known):
        close = get_close_matches(unknown[0], known)
        advice = f"Did you mean {' or '.join(close)}?" if close else f"The settings are {', '.join(known)}."
        raise ValueError(f"There is no {'kernel ' * (kind is Kernel)}setting {unknown[0]!r}. {advice}")
    kernels = given.get("kernels")
    for kernel in kernels if isinstance(kernels, list | tuple) else ():
        if isinstance(kernel, Mapping):
            _check_names(kernel, Kernel)
            if "feature_sigma" in kernel and not kernel.get("reference"):
                raise ValueError('A kernel has a feature_sigma but nothing to compare. Add reference = "image", say.')


def _plain(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        names = [key.strip().lower().lstrip("-").replace("-", "_") for key in value]
        if repeated := [key for key in names if names.count(key) > 1]:
            raise ValueError(f"{repeated[0]} is set twice. Keep one.")
        return {key: _plain(item, key) for key, item in zip(names, value.values(), strict=True)}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.strip().lower() if isinstance(value, str) and name != "encoder_weights" else value
