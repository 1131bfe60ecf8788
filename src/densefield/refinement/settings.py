"""The settings of one refinement: from a file, which `tune` may have written, and then from the caller."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from densefield.images.atomic import atomic_write
from densefield.options.files import check_names, read_toml, validated
from densefield.refinement.options import Kind, RefineSettings

FORMAT_VERSION = 1

_SETTINGS = TypeAdapter(RefineSettings)
_ONLY_FOR = {"confidence": "labels", "unknown": "labels", "full_scale": "probabilities"}

SettingsSource = str | Path | Mapping[str, Any] | RefineSettings | None


def choose_settings(source: SettingsSource, overrides: Mapping[str, Any], kind: Kind) -> RefineSettings:
    """The settings of `source`, with the caller's `overrides` on top."""
    check_names(overrides, RefineSettings)
    options = plain_numbers(overrides)
    if "reference" in options and options["reference"] is None:  # as the layer spells it
        options["reference"] = "none"
    for name, its_kind in _ONLY_FOR.items():
        if options.get(name) is not None and kind != its_kind:
            raise ValueError(
                f"{name} is for {its_kind}, but kind is {kind!r}. Set kind to {its_kind}, or leave {name} out."
            )

    if isinstance(source, Mapping):
        base = stored_settings(plain_numbers(source))
    elif isinstance(source, str | Path):
        base = read_settings(Path(source))
    else:
        base = source or RefineSettings()
    reference = options.get("reference", "auto")
    if "auto" not in (base.reference, reference) and reference != base.reference:
        # A width in intensity means nothing in probability, nor the other way round.
        options.setdefault("feature_sigma", None)
        options.setdefault("feature_unit", None)
    return parse_settings(vars(base) | options)


def plain_numbers(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options with arrays, tensors and NumPy's numbers turned into Python's lists and numbers."""
    return {name: _plain(value) for name, value in options.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value


def parse_settings(options: Mapping[str, Any]) -> RefineSettings:
    return validated(_SETTINGS, RefineSettings.with_tuples(dict(options)))


def read_settings(path: Path) -> RefineSettings:
    options = read_toml(path)
    if not options:
        raise ValueError(f"{path} holds no settings. Check that it is the right file, or leave it out.")
    try:
        return stored_settings(options)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def stored_settings(content: Mapping[str, Any]) -> RefineSettings:
    """The settings in the content of a settings file."""
    options = dict(content)
    version = options.pop("format_version", FORMAT_VERSION)
    if version not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        raise ValueError(f"it has format version {version!r}, and this densefield reads {FORMAT_VERSION}. Upgrade it.")
    check_names(options, RefineSettings)
    return parse_settings(options)


def write_settings(path: Path, settings: RefineSettings) -> None:
    """Write a settings file, defaults included, so that a later change to them leaves its meaning alone."""
    content = {"format_version": FORMAT_VERSION} | vars(settings)
    # Finite numbers, lists of them, booleans and strings are spelled alike in JSON and TOML.
    lines = [
        f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in content.items() if value is not None
    ]
    with atomic_write(path) as temporary:
        temporary.write_text("".join(lines), encoding="utf-8")


def describe(settings: RefineSettings) -> str:
    """Describe complete settings in one line, for people."""
    unit = f" {settings.position_unit}" if settings.position_unit else ""
    parts = []
    if settings.appearance_weight and settings.reference != "none":
        feature_sigma = _listed(settings.feature_sigma)
        if settings.feature_unit == "sd":
            feature_sigma += " SD"
        parts.append(
            f"{settings.reference} kernel of weight {settings.appearance_weight:.3g}, "
            f"position sigma {_listed(settings.position_sigma)}{unit} and feature sigma {feature_sigma}"
        )
        if settings.balance:
            parts[0] += f", with a balance of {settings.balance:.3g}"
    if settings.smoothness_weight:
        sigma = _listed(settings.smoothness_sigma) + unit
        parts.append(f"smoothness kernel of weight {settings.smoothness_weight:.3g} and sigma {sigma}")
    parts.append(f"{settings.iterations} iteration(s)")

    start = "CRF" if settings.use_crf else "The CRF is off (use_crf = false). It would be"
    if settings.threshold != RefineSettings.threshold:
        start = f"Threshold {settings.threshold:.7g}. {start}"
    return f"{start}: {'; '.join(parts)}."


def _listed(numbers: tuple[float, ...] | None) -> str:
    return " ".join(f"{number:.3g}" for number in numbers or ())
