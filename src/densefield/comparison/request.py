"""What the caller asks for, read from keywords, a TOML file and the comparison that is being resumed.

A method is typed as text, such as `posterior+iterations=5`, or given as a table of options. Both are read into
a table of `train`'s options, which may also hold a `name`, a folder of `predictions`, and a `crf` that names one
of the methods that train none, such as "postproc".
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from pydantic import TypeAdapter

from densefield.checking.coverage import Coverage
from densefield.comparison.arms import SPECIAL_KINDS, Arm, build_arms
from densefield.comparison.options import ComparisonOptions
from densefield.comparison.state import ComparisonState
from densefield.options.files import check_names, read_toml, validated
from densefield.options.network import ENCODERS, TIMM
from densefield.refinement.settings import plain_numbers
from densefield.training.options import CRFKind
from densefield.training.settings import TrainingSettings
from densefield.training.sparse import crf_loss_weight

Method = str | Mapping[str, Any]
Predictions = Mapping[str, str | Path] | str | Path | Iterable[str | Path]

PAPER_METHODS = ("cnn", "postproc", "spatial", "intensity", "posterior")

# These stand for weights of the CRF loss, until the labels have been read.
_WEIGHT_FROM_LABELS = "on"
_AS_IN_TRAIN = "as in train"

# The words that a method can be typed with, and the option that each one sets.
_WORDS: dict[str, dict[str, Any]] = {
    **{kind: {"crf": kind} for kind in get_args(CRFKind)},
    **{kind: {"crf": kind} for kind in SPECIAL_KINDS},
    **{encoder: {"encoder": encoder} for encoder in ENCODERS},
    "cnn": {"crf": "none"},
    "fcn8": {"decoder": "fcn8"},
    "labelled-only": {"name": "Labelled voxels alone", "thinning": 0.0, "self_training": 0.0},
    "crf-loss": {"crf_loss": _WEIGHT_FROM_LABELS},
    "default": {"name": "Default", "crf": TrainingSettings.crf, "crf_loss": _AS_IN_TRAIN},
}
_SWITCHES = tuple(field.name for field in fields(TrainingSettings) if isinstance(field.default, bool))

# A separator counts only before a letter or at the end: "1,2,2" is a list of numbers, and "1e+3" is a number.
_BETWEEN_METHODS = re.compile(r"[,;]\s*(?=[a-zA-Z]|$)")
_BETWEEN_OPTIONS = re.compile(r"\+(?:--)?\s*(?=[a-zA-Z]|$)")

_OPTIONS_ADAPTER = TypeAdapter(ComparisonOptions)


@dataclass(frozen=True)
class Request:
    options: ComparisonOptions
    shared: dict[str, Any]  # the options of training that were given for every arm
    arms: tuple[Arm, ...]


@dataclass(frozen=True)
class _MethodList:
    """Declares the one key that a TOML file may have besides the options."""

    methods: list[Method]


def read_request(
    methods: Method | Iterable[Method] | None,
    predictions: Predictions | None,
    keywords: Mapping[str, Any],
    config: str | Path | None,
    resumed: ComparisonState | None,
    coverage: Coverage | None = None,
) -> Request:
    """Combine and check the settings, and build the arms.

    Keywords override the file. Both override what a resumed comparison began with, where that may change.
    `coverage` is that of the data set's labels, once they have been read.
    """
    check_names(keywords, TrainingSettings, ComparisonOptions)
    settings = {}
    if config:
        settings = _read_config(Path(config))
    settings |= plain_numbers(keywords)
    if settings.get("test_share"):
        raise ValueError("test_share is for train. A comparison tests in every split: give test_cases, a number.")
    for option in ("folds", "init"):
        if settings.get(option):
            raise ValueError(f"{option} is for train. A comparison trains each arm from the start, in every split.")

    # What remains after the methods and the comparison's own options are taken out is for training.
    method_tables = settings.pop("methods", None)
    options = _pop_options(settings, resumed)
    if settings.get("encoder_weights"):
        settings["encoder_weights"] = str(Path(settings["encoder_weights"]).resolve())
    if methods is not None:
        method_tables = read_methods(methods)
    prediction_tables = _read_predictions(predictions)

    coverage = coverage or Coverage()
    if resumed is None:
        method_tables = method_tables or _usual_methods(coverage, has_dense_masks=bool(options.dense))
    if method_tables is not None:
        method_tables = [_with_crf_loss_weight(table, coverage) for table in method_tables]
        if not options.dense and any(table.get("crf") == "dense" for table in method_tables):
            raise ValueError("The method dense needs full masks. Give the data set that has them as --dense.")

    if resumed is None:
        return Request(options, settings, build_arms(method_tables + prediction_tables, settings))

    shared = resumed.shared | settings
    resumed.check_options(shared, options)
    if method_tables is not None:
        return Request(options, shared, build_arms(method_tables + prediction_tables, shared))
    outside_arms = [arm for arm in build_arms(prediction_tables, shared) if arm.predictions]
    return Request(options, shared, _add_outside_arms(resumed.arms, outside_arms))


def _usual_methods(coverage: Coverage, *, has_dense_masks: bool) -> list[dict[str, Any]]:
    if not coverage.is_sparse:
        return read_methods(PAPER_METHODS)
    methods: list[Method] = []
    if coverage.has_strokes or coverage.unlabelled:  # otherwise the CNN learns from labelled voxels alone
        methods += [{"name": "Best without a CRF"}, "labelled-only"]
    methods += ["posterior", {"name": "CRF loss", **_WORDS["crf-loss"]}, "default"]
    if has_dense_masks:
        methods.append("dense")
    return read_methods(methods)


def _with_crf_loss_weight(table: Mapping[str, Any], coverage: Coverage) -> dict[str, Any]:
    weight = table.get("crf_loss")
    if weight == _AS_IN_TRAIN and not coverage.has_strokes:
        return {**table, "crf_loss": 0.0}
    if weight in (_AS_IN_TRAIN, _WEIGHT_FROM_LABELS):
        return {**table, "crf_loss": round(crf_loss_weight(coverage), 2)}
    return dict(table)


def read_methods(methods: Method | Iterable[Method]) -> list[dict[str, Any]]:
    """Return a table of options for each method. One text may list several methods."""
    if isinstance(methods, str | Mapping) or not isinstance(methods, Iterable):
        methods = [methods]
    tables = []
    for method in methods:
        if isinstance(method, Mapping):
            tables.append(dict(method))
        elif isinstance(method, str):
            tables += [_parse_method(text) for text in _split_methods(method)]
        else:
            raise ValueError(f"methods holds {method!r}; expected names such as 'posterior', or tables of options.")

    for table in tables:
        if isinstance(table.get("crf"), str):
            table["crf"] = _usual_crf_name(table["crf"])
    return tables


def _read_config(path: Path) -> dict[str, Any]:
    """Read a TOML file of settings and methods. Relative paths in it start from its folder."""
    content = read_toml(path)
    try:
        check_names(content, TrainingSettings, ComparisonOptions, _MethodList)
        if "methods" in content:
            content["methods"] = read_methods(content["methods"])
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    for table in (content, *content.get("methods", ())):
        for name in ("encoder_weights", "predictions", "dense"):
            if name in table:
                table[name] = path.parent / Path(str(table[name])).expanduser()
    return content


def _pop_options(settings: dict[str, Any], resumed: ComparisonState | None) -> ComparisonOptions:
    """Remove the comparison's own options from `settings`, and apply them over those of the resumed comparison."""
    new_values = {}
    for field in fields(ComparisonOptions):
        if field.name in settings:
            new_values[field.name] = settings.pop(field.name)
    if new_values.get("dense"):
        new_values["dense"] = str(Path(new_values["dense"]).resolve())
    earlier_values = {}
    if resumed:
        earlier_values = dict(vars(resumed.options))
        if new_values.get("use_test_set"):
            earlier_values["test_cases"] = None  # the two exclude each other
    return validated(_OPTIONS_ADAPTER, earlier_values | new_values)


def _read_predictions(predictions: Predictions | None) -> list[dict[str, Any]]:
    """Return a method's table for each folder of predictions. In a list, "NAME=FOLDER" gives one a name."""
    if predictions is None:
        return []
    if isinstance(predictions, Mapping):
        return [{"name": name, "predictions": folder} for name, folder in predictions.items()]
    if isinstance(predictions, str | Path):
        predictions = [predictions]
    tables: list[dict[str, Any]] = []
    for entry in predictions:
        path = Path(entry)
        if "=" in str(path) and not path.exists():
            name, folder = str(path).split("=", maxsplit=1)
            tables.append({"name": name, "predictions": folder})
        else:
            tables.append({"predictions": path})
    return tables


def _add_outside_arms(earlier_arms: Sequence[Arm], outside_arms: Sequence[Arm]) -> tuple[Arm, ...]:
    """Append predictions from elsewhere to a resumed comparison's arms. They replace earlier ones of their name."""
    new_names = {arm.folder_name for arm in outside_arms}
    arms = []
    for arm in earlier_arms:
        if arm.folder_name not in new_names:
            arms.append(arm)
        elif not arm.predictions:
            raise ValueError(f"An arm is already called {arm.title!r}. Give the predictions another name.")
    for arm in outside_arms:
        arms.append(replace(arm, baseline=earlier_arms[0].title))
    return tuple(arms)


def _split_methods(text: str) -> list[str]:
    """Split a list of methods at commas, semicolons and spaces."""
    methods = []
    for piece in _BETWEEN_METHODS.split(text.strip()):
        # Spaces may belong to one method, as in "Largest component", or to a name or a path in it.
        is_one_word = _normalize_word(piece) in _WORDS
        has_free_text = re.search("(name|weights) *=", piece, re.IGNORECASE)
        if is_one_word or has_free_text:
            methods.append(piece)
        else:
            without_inner_spaces = re.sub(r"\s*([+=,])\s*", r"\1", piece)
            methods += without_inner_spaces.split()
    return methods


def _parse_method(text: str) -> dict[str, Any]:
    """Return the options of one method, whose parts are joined by plus signs."""
    options: dict[str, Any] = {}
    for part in _BETWEEN_OPTIONS.split(text):
        for name, value in _parse_part(part.strip(), text).items():
            adds_crf_to_cnn = name == "crf" and options.get("crf") == "none"  # as in cnn+posterior
            if name in options and options[name] != value and not adds_crf_to_cnn:
                raise ValueError(f"The method {text!r} sets {name} twice. For two arms, part them with a space.")
            options[name] = value
    return options


def _parse_part(part: str, method: str) -> Mapping[str, Any]:
    """Return the option that one part of a method sets. It is `option=value`, a switch, an encoder or a word."""
    name, equals_sign, value = part.partition("=")
    name = name.strip().lower().replace("-", "_")
    if equals_sign:
        return {name: _parse_value(name, value)}
    if part.lower().startswith(TIMM):
        return {"encoder": part.lower()}
    switch = name.removeprefix("no_")
    if switch in _SWITCHES:
        return {switch: not name.startswith("no_")}
    word = _normalize_word(part)
    if word in _WORDS:
        return _WORDS[word]
    raise _unknown_method_error(part, method)


def _parse_value(option: str, text: str) -> str | list[str]:
    """Return one value or a list of them, still as text: checking the settings gives them their types."""
    if option in ("name", "encoder_weights"):
        return text.strip()
    values = [value.strip().lower() for value in text.split(",")]
    if len(values) == 1:
        return values[0]
    return values


def _usual_crf_name(name: str) -> str:
    """Translate any spelling of a CRF. An unknown name is left for the check of the settings to refuse."""
    options = _WORDS.get(_normalize_word(name), {})
    return options.get("crf", name)


def _normalize_word(word: str) -> str:
    """Reduce the papers' spellings, such as Posterior-CRF and FL-CRF-e-1, to those of `_WORDS`."""
    word = re.sub(r"[\s_]+", "-", word.strip().lower())
    word = re.sub(r"^fl-(crf-)?|-(crf|cnn)$", "", word)
    if word in _WORDS:
        return word
    return word.replace("-", "")


def _unknown_method_error(part: str, method: str) -> ValueError:
    message = f"There is no method {part!r}"
    if part != method:
        message += f" (in {method!r})"
    message += ". "
    close_matches = get_close_matches(part.lower(), [*_WORDS, *_SWITCHES], n=1)
    if close_matches:
        message += f"Did you mean {close_matches[0]}? "
    message += (
        f"Choose from {', '.join(PAPER_METHODS)}, e1 to e5, d1 to d4, the encoders, labelled-only, crf-loss, default "
        "and dense. Add options of train with +, as in posterior+learn-sigmas or resnet50+intensity+iterations=10."
    )
    return ValueError(message)
