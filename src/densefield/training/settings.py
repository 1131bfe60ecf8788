"""All the options of one run: from a preset, then a TOML file, then what the caller gives."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, get_args

from pydantic import TypeAdapter

from densefield.crf.kernel import Kernel
from densefield.images.label_codes import as_code
from densefield.images.sparse_labels import EMPTY_SLICE
from densefield.options.base import MOST_MEMBERS
from densefield.options.files import check_names, read_toml, validated
from densefield.options.network import FeatureLevel
from densefield.refinement.options import RefineSettings
from densefield.training.options import DataOptions, NetworkOptions, RunOptions, SparseOptions, TrainingCRFOptions
from densefield.training.presets import KERNEL_OPTIONS, PRESETS, preset_options
from densefield.training.tuned import starting_options

DEFAULT_MINUTES = 30.0
_PATH_OPTIONS = ("encoder_weights", "init")
IDLE_WITH = {
    "none": tuple(field.name for field in fields(TrainingCRFOptions) if field.name != "crf"),
    "spatial": ("appearance_weight", "position_sigma", "feature_sigma", "reference_gradient"),
}


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(DataOptions, SparseOptions, TrainingCRFOptions, NetworkOptions, RunOptions):
    """`kernels` are any kernels, in place of the two that `crf`, the weights and the sigmas describe.

    `tuned` is a file of `tune`'s, whose sigmas fill in for those that are not set.
    """

    kernels: tuple[Kernel, ...] | None = None
    tuned: RefineSettings | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.spacing and (self.in_voxels or self.resize):
            raise ValueError("spacing cannot go with in_voxels or resize, which ignore it. Leave one out.")
        if self.crop and len(self.crop) != 2:
            raise ValueError(f"crop is {self.crop}; expected a height and a width.")
        if self.folds and not 2 <= self.folds <= MOST_MEMBERS:
            raise ValueError(f"folds is {self.folds}; expected 2 to {MOST_MEMBERS}. Leave it out to train one model.")
        if self.folds and self.test_share:
            raise ValueError("folds tests every case once, so it cannot go with test_share. Leave one out.")
        if self.init and (self.starting_weights or self.preset):
            raise ValueError("init gives the network and its weights, so it cannot go with pretrained or a preset.")
        self.check_pretrained(self.starting_weights)
        if self.kernels is not None:
            self._check_kernels(self.kernels)

    def _check_kernels(self, kernels: tuple[Kernel, ...]) -> None:
        if self.tuned:
            raise ValueError("kernels and a file of tune's both give the CRF's starting values. Leave one out.")
        for name in KERNEL_OPTIONS:
            if getattr(self, name) != getattr(TrainingCRFOptions, name):
                raise ValueError(f"kernels replaces {name}: set it in each kernel.")
        if not kernels or self.crf == "none":
            raise ValueError('kernels needs at least one kernel, and cannot go with crf="none".')
        compares_features = any(kernel.reference == "features" for kernel in kernels)
        if compares_features != bool(self.feature_level):
            raise ValueError('A kernel with reference "features" and an FL-CRF level, such as crf="e1", go together.')

    @property
    def feature_level(self) -> Any:
        if self.crf in get_args(FeatureLevel):
            return self.crf
        return None

    @property
    def ignored_code(self) -> int | None:
        if self.ignore_label is not None:
            return as_code(self.ignore_label)
        if self.labelled == "slices":
            return EMPTY_SLICE
        return None

    @property
    def starting_weights(self) -> bool | str:
        """What a network takes as `pretrained`."""
        return self.encoder_weights or self.pretrained

    @property
    def seconds(self) -> float:
        """The time limit, which is infinite when only steps are given."""
        if self.minutes is not None:
            return 60 * self.minutes
        if self.steps:
            return math.inf
        return 60 * DEFAULT_MINUTES


_SETTINGS = TypeAdapter(TrainingSettings)


def read_config(path: Path) -> dict[str, Any]:
    options = read_toml(path)
    try:
        if "format_version" in options:
            options = starting_options(options)
        _check_names(options)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    for name in _PATH_OPTIONS:
        if isinstance(options.get(name), str):
            options[name] = path.parent / Path(options[name]).expanduser()
    return options


def parse_settings(given: Mapping[str, Any], base: TrainingSettings | None = None) -> TrainingSettings:
    """Check what is `given`, and fill in the rest from `base`, or else from the preset and the defaults."""
    _check_names(given)
    options = TrainingSettings.with_tuples(dict(given))
    for name in _PATH_OPTIONS:
        if isinstance(options.get(name), str | Path):
            options[name] = str(Path(options[name]).resolve())
    if options.get("kernels") and options.get("crf") in ("posterior", "intensity", "spatial"):
        raise ValueError(f"crf={options['crf']!r} and kernels both say what the CRF compares. Leave one out.")
    _warn_of_idle(options)
    preset = options.get("preset")
    if base is not None:
        options = vars(base) | options
    elif isinstance(preset, str) and preset in PRESETS:
        options = TrainingSettings.with_tuples(preset_options(preset, options)) | options
    return validated(_SETTINGS, options)


def _warn_of_idle(given: Mapping[str, Any]) -> None:
    """Warn of options that this kind of CRF ignores. It is no error, so that one command can serve every arm."""
    idle = IDLE_WITH.get(str(given.get("crf")), ())
    named = [name for name in idle if given.get(name) not in (None, getattr(TrainingCRFOptions, name))]
    if named:
        warnings.warn(f"with crf={given['crf']!r}, these have no effect: {', '.join(named)}.", stacklevel=4)


def _check_names(given: Mapping[str, Any]) -> None:
    check_names(given, TrainingSettings)
    kernels = given.get("kernels")
    if not isinstance(kernels, list | tuple):
        return
    for kernel in kernels:
        if isinstance(kernel, Mapping):
            check_names(kernel, Kernel, what="kernel setting")
            if "feature_sigma" in kernel and not kernel.get("reference"):
                raise ValueError('A kernel has a feature_sigma but nothing to compare. Add reference = "image", say.')
