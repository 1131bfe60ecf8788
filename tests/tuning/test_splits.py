"""The searched and the held-out cases share no subject, and each hold every label."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from named_scans import VISITS, named, subjects_in, ungrouped
from small_scans import save, scan
from speckle import speckled

import densefield
from densefield.tuning.options import SearchOptions
from densefield.tuning.splits import split_cases


def predicted(folder, names, **options):
    named(folder / "data", names, **options)
    (folder / "predicted").mkdir()
    for name in names:
        labels = densefield.read_image(folder / f"data/masks/{name}.png").data[0]
        save(folder / f"predicted/{name}.png", speckled(labels, 3).argmax(0).astype(np.uint8))
    return folder


def tuned(folder, labels="data/masks", **options):
    options = {"out": folder / "out", "kind": "labels", "trials": 1, "progress": False} | options
    return densefield.tune(folder / "predicted", folder / labels, reference="none", **options)


def held_out(tuning):
    return list(tuning.summary["held_out"]["cases"])


def test_subjects_in_the_names_stay_whole(tmp_path, capsys):
    names = held_out(tuned(predicted(tmp_path, VISITS), progress=True))
    assert (len(names), len(subjects_in(names))) == (6, 2)
    assert "6 subjects from the names" in capsys.readouterr().err
    with pytest.raises(ValueError, match="part the cases of one subject"):
        tuned(tmp_path, test_cases=VISITS[0], overwrite=True)
    assert held_out(tuned(tmp_path, test_cases=VISITS[0], subject="none", overwrite=True)) == VISITS[:1]


def test_a_stated_column_groups_the_cases_and_reaches_no_file(tmp_path):
    predicted(tmp_path, "abcdef")
    rows = [f"images/{name}.png,masks/{name}.png,Doe{number % 3}" for number, name in enumerate("abcdef")]
    (tmp_path / "data/cases.csv").write_text("\n".join(["image,label,owner", *rows]))
    assert "".join(held_out(tuned(tmp_path, "data/cases.csv", subject="owner"))) in ("ad", "be", "cf")
    assert not any(b"doe0" in path.read_bytes().lower() for path in (tmp_path / "out").iterdir())


def test_one_volumes_last_slices_are_held_out_and_the_verdict_says_so(tmp_path):
    tuning = tuned(predicted(tmp_path, [f"slice{number}" for number in range(6, 12)]))
    assert held_out(tuning) == ["slice10", "slice11"]
    assert "share a subject" in tuning.verdict
    assert held_out(tuned(tmp_path, resume=True, trials=2)) == held_out(tuning)


def test_a_resumed_search_keeps_its_split_when_another_draw_ends_in_the_same_cases():
    truths = [1, 1, 0, 0, 1]
    cases = [
        SimpleNamespace(name=f"slice{number}", subject="one", truth=np.array([label]))
        for number, label in enumerate(truths)
    ]
    for seed in range(20):
        options = SearchOptions(seed=seed)
        searched, unseen = split_cases(cases, [1], options)
        stored = [case.name for case in searched + unseen]
        assert split_cases(cases, [1], options, stored) == (searched, unseen)


def test_a_search_that_began_ungrouped_resumes_with_its_split(tmp_path):
    with ungrouped():
        begun = tuned(predicted(tmp_path, VISITS[:9]))
    resumed = tuned(tmp_path, resume=True, trials=2)
    assert held_out(resumed) == held_out(begun)
    assert "share a subject" in resumed.verdict


def test_each_side_gets_a_rare_label(tmp_path):
    predicted(tmp_path, "abcdefghi", with_second="ab")
    for seed in range(4):
        names = held_out(tuned(tmp_path, seed=seed, overwrite=True))
        assert len({"a", "b"}.intersection(names)) == 1
        assert held_out(tuned(tmp_path, seed=seed, resume=True)) == names
    for test_cases, side in {"c": "held-out", "ab": "searched"}.items():
        with pytest.raises(ValueError, match=rf"No {side} case holds the label\(s\) \[2\], so this validation"):
            tuned(tmp_path, test_cases=list(test_cases), overwrite=True)


def test_the_label_values_that_probabilities_carry_are_used_with_a_given_voxel_size(tmp_path):
    (tmp_path / "predicted").mkdir()
    for seed in range(3):
        classes = scan(seed)[1]
        save(tmp_path / f"data/masks/{seed}.png", np.array([2, 1, 3], np.uint8)[classes])
        probabilities = densefield.Image.from_array(speckled(classes, 3, seed=seed))
        densefield.write_image(tmp_path / f"predicted/{seed}.tif", replace(probabilities, label_values=(2, 1, 3)))
    (tmp_path / "data/dataset.json").write_text('{"labels": {"1": "pet", "2": "background", "3": "border"}}')
    tuning = tuned(tmp_path, "data", kind="probabilities", voxel_size=(2, 2))
    assert (tuning.summary["labels"], tuning.settings.voxel_size) == ((1, 3), (2, 2))
    assert tuning.summary["held_out"]["no_crf"] > 0.6

    for seed in range(3):
        path = tmp_path / f"predicted/{seed}.tif"
        densefield.write_image(path, densefield.Image.from_array(densefield.read_image(path).data), overwrite=True)
    with pytest.raises(ValueError, match="do not say which label"):
        tuned(tmp_path, "data", kind="probabilities", overwrite=True)
