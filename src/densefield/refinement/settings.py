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


def choose_settings(source: SettingsSource, given: Mapping[str, Any], kind: Kind) -> RefineSettings:
    """What is `given` overrides the file."""
    check_names(given, RefineSettings)
    options = plain_numbers(given)
    if options.get("reference", "") is None:  # as the layer spells it
        options["reference"] = "none"
    for name, only in _ONLY_FOR.items():
        if options.get(name) is not None and kind != only:
            raise ValueError(f"{name} is for {only}, but kind is {kind!r}. Set kind to {only}, or leave {name} out.")
    if isinstance(source, Mapping):
        source = stored_settings(plain_numbers(source))
    stored = read_settings(Path(source)) if isinstance(source, str | Path) else source or RefineSettings()
    if stored.reference != "auto" and options.get("reference", "auto") not in (stored.reference, "auto"):
        # A width in intensity means nothing in probability, nor the other way round.
        options = {"feature_sigma": None, "feature_unit": None} | options
    return parse_settings(vars(stored) | options)


def plain_numbers(options: Mapping[str, Any]) -> dict[str, Any]:
    """Arrays, tensors and NumPy's numbers become Python's."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        return value.tolist() if hasattr(value, "tolist") else value

    return {name: plain(value) for name, value in options.items()}


def parse_settings(options: Mapping[str, Any]) -> RefineSettings:
    return validated(_SETTINGS, RefineSettings.with_tuples(dict(options)))


def read_settings(path: Path) -> RefineSettings:
    if not (options := read_toml(path)):
        raise ValueError(f"{path} holds no settings. Check that it is the right file, or leave it out.")
    try:
        return stored_settings(options)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def stored_settings(content: Mapping[str, Any]) -> RefineSettings:
    options = dict(content)
    if (version := options.pop("format_version", FORMAT_VERSION)) not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        raise ValueError(f"it has format version {version!r}, and this densefield reads {FORMAT_VERSION}. Upgrade it.")
    check_names(options, RefineSettings)
    return parse_settings(options)


def write_settings(path: Path, settings: RefineSettings) -> None:
    """Defaults are written too, so that a later change to them leaves the file's meaning alone."""
    content = {"format_version": FORMAT_VERSION} | vars(settings)
    # Finite numbers, lists of them, booleans and strings are spelled alike in JSON and TOML.
    lines = [
        f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in content.items() if value is not None
    ]
    with atomic_write(path) as temporary:
        temporary.write_text("".join(lines), encoding="utf-8")


def describe(settings: RefineSettings) -> str:
    """Complete settings, in a line for people."""

    def listed(numbers: tuple[float, ...] | None) -> str:
        return " ".join(f"{number:.3g}" for number in numbers or ())

    unit = f" {settings.position_unit}" if settings.position_unit else ""
    parts = []
    if settings.appearance_weight and settings.reference != "none":
        width = listed(settings.feature_sigma) + " SD" * (settings.feature_unit == "sd")
        parts.append(
            f"{settings.reference} kernel of weight {settings.appearance_weight:.3g}, "
            f"position sigma {listed(settings.position_sigma)}{unit} and feature sigma {width}"
        )
    if settings.smoothness_weight:
        reach = listed(settings.smoothness_sigma) + unit
        parts.append(f"smoothness kernel of weight {settings.smoothness_weight:.3g} and sigma {reach}")
    start = "CRF" if settings.use_crf else "The CRF is off (use_crf = false). It would be"
    start = f"Threshold {settings.threshold:.7g}. " * (settings.threshold != RefineSettings.threshold) + start
    return f"{start}: {'; '.join([*parts, f'{settings.iterations} iteration(s)'])}."
