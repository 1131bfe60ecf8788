"""The arms of a comparison. Each CRF is set against a CNN that differs from it in nothing else."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

from densefield.training.options import TrainingCRFOptions
from densefield.training.presets import KERNEL_OPTIONS
from densefield.training.settings import IDLE_WITH, TrainingSettings, parse_settings

Kind = Literal["trained", "reseeded", "largest-component", "postproc", "dense", "outside"]

# A method's `crf` may name one of these kinds of arm, none of which trains a CRF.
SPECIAL_KINDS = ("postproc", "reseeded", "largest-component", "dense")

# The value that every option of the CRF has in an arm without one.
_NO_CRF: dict[str, Any] = {
    **{field.name: field.default for field in fields(TrainingCRFOptions)},
    "crf": "none",
    "kernels": None,
}
_NO_CRF_LOSS: dict[str, Any] = {"crf_loss": 0.0}
# These options decide the budget, the splits, or what a case is.
_SAME_FOR_ALL_ARMS = (
    "minutes",
    "steps",
    "seed",
    "patience",
    "validation_share",
    "test_share",
    "folds",
    "init",
    "postprocess",
    "preset",
    "tuned",
    "label_file",
    "channels",
    "axes",
    "voxel_size",
    "subject",
    "allow_unusual",
    "slices",
    "ignore_label",
    "labelled",
    "in_voxels",
    "resize",
)
_TITLES = {
    "none": "CNN",
    "reseeded": "Reseeded CNN",
    "largest-component": "Largest component",
    "dense": "Dense masks",
    "postproc": "Postproc-CRF",
    "spatial": "Spatial-CRF",
    "intensity": "Intensity-CRF",
    "posterior": "Posterior-CRF",
}
_MAX_ARMS = 100
_MAX_FOLDER_NAME_BYTES = 200


@dataclass(frozen=True, kw_only=True)
class Arm:
    """One method in a comparison. An arm that works on a CNN's outputs has that CNN's `settings`."""

    title: str
    kind: Kind
    settings: TrainingSettings
    baseline: str | None = None  # the title of the CNN that it is tested against; None for the first arm
    predictions: Path | None = None  # the folder of label maps, if they were made elsewhere

    @property
    def folder_name(self) -> str:
        return re.sub(r"[\W_]+", "-", self.title.lower()).strip("-")

    @property
    def is_trained(self) -> bool:
        return self.kind in ("trained", "reseeded", "dense")

    @property
    def is_cnn(self) -> bool:
        """Whether it is a network with no CRF, which the other arms of that network start from."""
        return self.kind == "trained" and not self.has_crf

    @property
    def has_crf(self) -> bool:
        """Whether it has one as post-processing, as a layer or as a loss."""
        return self.kind == "postproc" or self.has_crf_layer or bool(self.settings.crf_loss)

    @property
    def has_crf_layer(self) -> bool:
        return self.settings.crf != "none"

    @property
    def identity(self) -> tuple[Kind, TrainingSettings, Path | None]:
        """Two arms that agree in this are the same arm, whatever their titles."""
        return self.kind, self.settings, self.predictions


class _ArmWithCNN(NamedTuple):
    arm: Arm
    cnn: Arm  # the same network with no CRF


def build_arms(methods: Sequence[Mapping[str, Any]], shared: Mapping[str, Any]) -> tuple[Arm, ...]:
    """Return the CNN, the reseeded CNN and the largest component, then each of `methods` after its own CNN.

    `shared` has the options of training that hold for every arm. An arm that comes up twice is listed once.
    """
    _check_shared_options(shared)
    base = parse_settings(shared)
    listed = [_build_arm(method, shared, base) for method in methods]
    # The title that the user gave also holds for an arm that was added before its own turn.
    titles: dict[object, str] = {}
    for arm, _ in listed:
        titles.setdefault(arm.identity, arm.title)

    arms: dict[object, Arm] = {}

    def add(arm: Arm, baseline: str | None) -> Arm:
        if arm.identity not in arms:
            title = titles.get(arm.identity, arm.title)
            arms[arm.identity] = replace(arm, title=title, baseline=baseline)
        return arms[arm.identity]

    first_cnn = add(_build_arm({}, shared, base).arm, baseline=None)
    for kind in ("reseeded", "largest-component"):
        add(_build_arm({"crf": kind}, shared, base).arm, baseline=first_cnn.title)
    for arm, cnn in listed:
        cnn = add(cnn, baseline=first_cnn.title)
        add(arm, baseline=cnn.title)

    if len(arms) > _MAX_ARMS:
        raise ValueError(f"These methods make {len(arms):,} arms; the limit is {_MAX_ARMS}.")
    _check_folder_names(list(arms.values()))
    return tuple(arms.values())


def _build_arm(method: Mapping[str, Any], shared: Mapping[str, Any], base: TrainingSettings) -> _ArmWithCNN:
    """Build the arm of one method. `base` is `shared`, parsed."""
    name = method.get("name")
    if not name and "kernels" in method:
        name = "CRF with its own kernels"
    options = {option: value for option, value in method.items() if option not in ("name", "predictions", "crf")}
    crf = _crf_of(method, base)
    try:
        _check_method(options, crf, has_predictions=method.get("predictions") is not None)
        settings = _method_settings(options, shared, crf, names_crf="crf" in method)
    except ValueError as error:
        raise ValueError(f"In the method {name or _title(crf, options)!r}: {error}") from error

    # A title names only the options that differ from those of the whole comparison.
    changes = {}
    for option in options:
        if getattr(settings, option) != getattr(base, option):
            changes[option] = getattr(settings, option)
    network_changes = {option: value for option, value in changes.items() if option not in _NO_CRF | _NO_CRF_LOSS}

    cnn_settings = replace(settings, **_NO_CRF, **_NO_CRF_LOSS)
    cnn_settings = replace(cnn_settings, warm_up=base.warm_up)  # a CNN trains the warm-up that its CRFs share
    cnn = Arm(title=_title("none", network_changes), kind="trained", settings=cnn_settings)

    if method.get("predictions") is not None:
        folder = Path(method["predictions"])
        title = str(name or folder.absolute().name)
        arm = Arm(title=title, kind="outside", settings=cnn_settings, predictions=folder.expanduser().resolve())
        return _ArmWithCNN(arm, cnn)

    title = str(name or _title(crf, changes))
    if crf == "dense":
        arm = Arm(title=title, kind="dense", settings=replace(cnn_settings, labelled="all"))
    elif crf in SPECIAL_KINDS:
        arm = Arm(title=title, kind=cast(Kind, crf), settings=cnn_settings)
    elif crf == "none" and settings.crf_loss:
        arm = Arm(title=title, kind="trained", settings=replace(cnn_settings, crf_loss=settings.crf_loss))
    elif crf == "none":
        arm = replace(cnn, title=title)
    else:
        arm = Arm(title=title, kind="trained", settings=settings)
    return _ArmWithCNN(arm, cnn)


def _crf_of(method: Mapping[str, Any], base: TrainingSettings) -> str:
    """Return the CRF that a method names. One that only sets a CRF's options gets the default CRF."""
    if "crf" in method:
        return str(method["crf"])
    if any(option in _NO_CRF for option in method):
        return base.crf
    return "none"


def _trains_crf(crf: str) -> bool:
    return crf != "none" and crf not in SPECIAL_KINDS


def _method_settings(
    options: Mapping[str, Any], shared: Mapping[str, Any], crf: str, *, names_crf: bool
) -> TrainingSettings:
    """Apply a method's options over the shared ones, less those that its CRF has no use for."""
    unused: Sequence[str] = ()
    if "kernels" in options:
        unused = KERNEL_OPTIONS
    elif _trains_crf(crf):
        unused = IDLE_WITH.get(crf, ())
    values = {option: value for option, value in shared.items() if option not in unused}
    values["crf_loss"] = 0.0  # unless the method asks for it
    values.update(options)

    kernels_define_crf = "kernels" in options and not names_crf
    if _trains_crf(crf) and not kernels_define_crf:
        values["crf"] = crf
    return parse_settings(values)


def _title(crf: str, options: Mapping[str, Any]) -> str:
    parts = [_TITLES.get(crf, f"FL-CRF-{crf}")]
    for option, value in options.items():
        parts.append(_describe_option(option, value))
    return ", ".join(parts)


def _describe_option(option: str, value: Any) -> str:
    """Word an option for a title: "resnet50", "no learn sigmas" or "patch size 64×64"."""
    words = option.replace("_", " ")
    if value is True:
        return words
    if value is False:
        return f"no {words}"
    if option == "crf_loss":
        words = "CRF loss"
    if option in ("encoder", "decoder"):
        return str(value)
    if not isinstance(value, tuple | list):
        value = [value]
    texts = []
    for item in value:
        if isinstance(item, float):
            texts.append(f"{item:.12g}")
        else:
            texts.append(str(item))
    return f"{words} {'×'.join(texts)}"


def _check_shared_options(shared: Mapping[str, Any]) -> None:
    for option in ("crf", "kernels", "tuned"):
        if option in shared:
            raise ValueError(f"{option} would give every arm the same CRF. Set it for one arm, in methods.")
    if shared.get("crf_loss"):
        raise ValueError("crf_loss would give every arm a CRF. Set it for one arm, as in --methods crf-loss=2.")
    has_pretrained_weights = shared.get("pretrained") or shared.get("encoder_weights")
    if has_pretrained_weights and "encoder" not in shared:
        raise ValueError(
            "Pretrained weights would hold for every arm, and the CNN's U-Net has none. Give all a timm --encoder, or "
            "list a method such as timm:resnet18+pretrained."
        )


def _check_method(options: Mapping[str, Any], crf: str, *, has_predictions: bool) -> None:
    if has_predictions and (options or crf != "none"):
        raise ValueError("predictions made elsewhere take no option but a name.")
    crf_options = sorted(option for option in options if option in _NO_CRF)
    if crf_options and not _trains_crf(crf):
        raise ValueError(f"it trains no CRF, so {crf_options[0]} would do nothing. Leave that out.")
    if options.get("crf_loss") and crf in SPECIAL_KINDS:
        raise ValueError("it trains no CRF, so crf_loss would do nothing. Leave that out.")
    for option in _SAME_FOR_ALL_ARMS:
        if option in options:
            raise ValueError(f"{option} must be the same for every arm. Set it for the whole comparison.")


def _check_folder_names(arms: Sequence[Arm]) -> None:
    titles_by_folder: dict[str, str] = {}
    for arm in arms:
        name_bytes = len(arm.folder_name.encode(errors="replace"))
        if not 0 < name_bytes <= _MAX_FOLDER_NAME_BYTES:
            raise ValueError(f"{arm.title!r} cannot name a folder. Give that method a short name, with letters in it.")
        if arm.folder_name in titles_by_folder:
            other_title = titles_by_folder[arm.folder_name]
            raise ValueError(f"Two different arms are called {other_title!r} and {arm.title!r}. Give one another name.")
        titles_by_folder[arm.folder_name] = arm.title
