"""The arms of a comparison. Each CRF is set against a CNN that differs from it in nothing else."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from densefield.training.options import TrainingCRFOptions
from densefield.training.presets import KERNEL_OPTIONS
from densefield.training.settings import IDLE_WITH, TrainingSettings, parse_settings

Kind = Literal["trained", "reseeded", "largest-component", "postproc", "outside"]

_NO_CRF: dict[str, Any] = {field.name: field.default for field in fields(TrainingCRFOptions)} | {
    "crf": "none",
    "kernels": None,
}
# They decide the budget, the splits, or what a case is.
_SAME_FOR_ALL = (
    *("minutes", "steps", "seed", "patience", "validation_share", "test_share", "preset", "tuned"),
    *("label_file", "channels", "axes", "slices", "ignore_label", "in_voxels", "resize"),
)
_TITLES = {
    "none": "CNN",
    "reseeded": "Reseeded CNN",
    "largest-component": "Largest component",
    **{kind: f"{kind.title()}-CRF" for kind in ("postproc", "spatial", "intensity", "posterior")},
}
_MOST_ARMS, _LONGEST_FOLDER_NAME = 100, 200


@dataclass(frozen=True, kw_only=True)
class Arm:
    """`baseline` is the title of the CNN that it is tested against, and None for the first arm.

    An arm that works on a CNN's outputs has that CNN's `settings`.
    """

    title: str
    kind: Kind
    settings: TrainingSettings
    baseline: str | None = None
    predictions: Path | None = None

    @property
    def folder_name(self) -> str:
        return re.sub(r"[\W_]+", "-", self.title.lower()).strip("-")

    @property
    def is_trained(self) -> bool:
        return self.kind in ("trained", "reseeded")

    @property
    def is_cnn(self) -> bool:
        """Whether it is the one that the other arms of its network start from."""
        return self.kind == "trained" and self.settings.crf == "none"

    @property
    def has_crf(self) -> bool:
        return self.kind == "postproc" or self.settings.crf != "none"

    @property
    def identity(self) -> tuple[Kind, TrainingSettings, Path | None]:
        return self.kind, self.settings, self.predictions


def build_arms(methods: Sequence[Mapping[str, Any]], shared: Mapping[str, Any]) -> tuple[Arm, ...]:
    """The CNN and its two cheap rivals, then the listed methods, each after its own CNN."""
    if of_one_arm := sorted({"crf", "kernels", "tuned"} & shared.keys()):
        raise ValueError(f"{of_one_arm[0]} would give every arm the same CRF. Set it for one arm, in methods.")
    if (shared.get("pretrained") or shared.get("encoder_weights")) and "encoder" not in shared:
        raise ValueError(
            "Pretrained weights would hold for every arm, and the CNN's U-Net has none. Give all a timm --encoder, or "
            "list a method such as timm:resnet18+pretrained."
        )
    base = parse_settings(shared)
    listed = [_arm(dict(method), shared, base) for method in methods]
    named = {arm.identity: arm.title for arm, _ in reversed(listed)}
    arms: dict[object, Arm] = {}

    def add(arm: Arm, baseline: Arm | None) -> Arm:
        own = replace(arm, title=named.get(arm.identity, arm.title), baseline=baseline.title if baseline else None)
        return arms.setdefault(arm.identity, own)

    first = add(_arm({}, shared, base)[0], None)
    for rival in ("reseeded", "largest-component"):
        add(_arm({"crf": rival}, shared, base)[0], first)
    for arm, cnn in listed:
        add(arm, add(cnn, first))
    _check_titles(list(arms.values()))
    return tuple(arms.values())


def _arm(options: dict[str, Any], shared: Mapping[str, Any], base: TrainingSettings) -> tuple[Arm, Arm]:
    """The arm, and its network with no CRF."""
    name, predictions = options.pop("name", None), options.pop("predictions", None)
    of_crf = sorted(options.keys() & _NO_CRF.keys() - {"crf"})
    is_said_by_kernels = "kernels" in options and "crf" not in options
    crf = str(options.pop("crf", base.crf if of_crf else "none"))
    name = name or ("CRF with its own kernels" if "kernels" in options else None)
    kind: Any = crf if crf in ("reseeded", "largest-component", "postproc") else "trained"
    trains_crf = kind == "trained" and crf != "none"
    try:
        if predictions is not None and (options or crf != "none"):
            raise ValueError("predictions made elsewhere take no option but a name.")
        if of_crf and not trains_crf:
            raise ValueError(f"it trains no CRF, so {of_crf[0]} would do nothing. Leave that out.")
        if fixed := [option for option in _SAME_FOR_ALL if option in options]:
            raise ValueError(f"{fixed[0]} must be the same for every arm. Set it for the whole comparison.")
        idle = KERNEL_OPTIONS if "kernels" in options else IDLE_WITH.get(crf, ()) if trains_crf else ()
        given = {option: value for option, value in shared.items() if option not in idle} | options
        settings = parse_settings(given | ({"crf": crf} if trains_crf and not is_said_by_kernels else {}))
    except ValueError as error:
        raise ValueError(f"In the method {name or _title(crf, options)!r}: {error}") from error
    changed = {option: value for option in options if (value := getattr(settings, option)) != getattr(base, option)}
    of_network = {option: value for option, value in changed.items() if option not in _NO_CRF}
    plain = replace(replace(settings, **_NO_CRF), warm_up=base.warm_up)
    cnn = Arm(title=_title("none", of_network), kind="trained", settings=plain)
    if predictions is not None:
        title, folder = str(name or Path(predictions).absolute().name), Path(predictions).expanduser().resolve()
        return Arm(title=title, kind="outside", settings=plain, predictions=folder), cnn
    return Arm(title=str(name or _title(crf, changed)), kind=kind, settings=settings if trains_crf else plain), cnn


def _title(crf: str, options: Mapping[str, Any]) -> str:
    def worded(name: str, value: Any) -> str:
        if isinstance(value, bool):
            return "no " * (not value) + name.replace("_", " ")
        if name in ("encoder", "decoder"):
            return str(value)
        parts = value if isinstance(value, tuple | list) else [value]
        return f"{name.replace('_', ' ')} {'×'.join(f'{p:.12g}' if isinstance(p, float) else str(p) for p in parts)}"

    return ", ".join([_TITLES.get(crf, f"FL-CRF-{crf}"), *(worded(*option) for option in options.items())])


def _check_titles(arms: Sequence[Arm]) -> None:
    if len(arms) > _MOST_ARMS:
        raise ValueError(f"These methods make {len(arms):,} arms; the limit is {_MOST_ARMS}.")
    seen: dict[str, str] = {}
    for arm in arms:
        if not 0 < len(arm.folder_name.encode(errors="replace")) <= _LONGEST_FOLDER_NAME:
            raise ValueError(f"{arm.title!r} cannot name a folder. Give that method a short name, with letters in it.")
        if arm.folder_name in seen:
            raise ValueError(
                f"Two different arms are called {seen[arm.folder_name]!r} and {arm.title!r}. Give one another name."
            )
        seen[arm.folder_name] = arm.title
