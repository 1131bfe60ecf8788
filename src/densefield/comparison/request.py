"""What the caller asks for, from keywords, a TOML file and the comparison that is being resumed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, make_dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from densefield.comparison.arms import Arm, build_arms
from densefield.comparison.methods import PAPER_METHODS, Method, read_methods
from densefield.comparison.options import ComparisonOptions
from densefield.comparison.state import ComparisonState
from densefield.options.files import check_names, read_toml, validated
from densefield.outputs.result_files import as_paths
from densefield.refinement.settings import plain_numbers
from densefield.training.settings import TrainingSettings

Predictions = Mapping[str, str | Path] | str | Path | Iterable[str | Path]

_OPTIONS = TypeAdapter(ComparisonOptions)
_LISTS = make_dataclass("Lists", ["methods"])
_PATHS = ("encoder_weights", "predictions")


@dataclass(frozen=True)
class Request:
    """`shared` has the options of training that were given for every arm."""

    options: ComparisonOptions
    shared: dict[str, Any]
    arms: tuple[Arm, ...]


def read_request(
    methods: Method | Iterable[Method] | None,
    predictions: Predictions | None,
    keywords: Mapping[str, Any],
    config: Path | None,
    resumed: ComparisonState | None,
) -> Request:
    """Keywords override the file, and both what a resumed comparison began with, where that may change."""
    check_names(keywords, TrainingSettings, ComparisonOptions)
    given = (_read_config(config) if config else {}) | plain_numbers(keywords)
    if given.get("test_share"):
        raise ValueError("test_share is for train. A comparison tests in every split: give test_cases, a number.")
    in_file = given.pop("methods", None)
    own = {field.name: given.pop(field.name) for field in fields(ComparisonOptions) if field.name in given}
    earlier = vars(resumed.options) | ({"test_cases": None} if own.get("use_test_set") else {}) if resumed else {}
    options = validated(_OPTIONS, earlier | own)
    if given.get("encoder_weights"):
        given["encoder_weights"] = str(Path(given["encoder_weights"]).resolve())
    shared = (resumed.shared if resumed else {}) | given
    listed = in_file if methods is None else read_methods(methods)
    outside = _outside(predictions)
    if resumed is None:
        return Request(options, shared, build_arms([*(listed or read_methods(PAPER_METHODS)), *outside], shared))
    resumed.check_options(shared, options)
    arms = build_arms([*(listed or ()), *outside], shared)
    if listed is None:
        arms = _after(resumed.arms, [arm for arm in arms if arm.predictions])
    return Request(options, shared, arms)


def _after(earlier: tuple[Arm, ...], added: list[Arm]) -> tuple[Arm, ...]:
    """Predictions from elsewhere replace those of their name."""
    names = {arm.folder_name for arm in added}
    kept = [arm for arm in earlier if not (arm.predictions and arm.folder_name in names)]
    if taken := [arm.title for arm in kept if arm.folder_name in names]:
        raise ValueError(f"An arm is already called {taken[0]!r}. Give the predictions another name.")
    return (*kept, *(replace(arm, baseline=earlier[0].title) for arm in added))


def _outside(predictions: Predictions | None) -> list[dict[str, Any]]:
    if isinstance(predictions, Mapping):
        return [{"name": name, "predictions": folder} for name, folder in predictions.items()]
    tables: list[dict[str, Any]] = []
    for path in as_paths(predictions if isinstance(predictions, str | Path | None) else list(predictions)):
        name, is_named, folder = str(path).partition("=")
        tables.append(
            {"name": name, "predictions": folder} if is_named and not path.exists() else {"predictions": path}
        )
    return tables


def _read_config(path: Path) -> dict[str, Any]:
    """Paths in it start from its folder."""
    content = read_toml(path)
    try:
        check_names(content, TrainingSettings, ComparisonOptions, _LISTS)
        if "methods" in content:
            content["methods"] = read_methods(content["methods"])
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    for table in (content, *content.get("methods", ())):
        table |= {name: path.parent / Path(str(table[name])).expanduser() for name in _PATHS if name in table}
    return content
