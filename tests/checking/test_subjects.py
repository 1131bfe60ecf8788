"""What `check` says of subjects and splits, and what it must not say."""

import csv

import pytest
from named_scans import VISITS, named

import densefield


def test_the_summary_and_the_table_show_the_subjects(tmp_path):
    result = densefield.check(named(tmp_path, VISITS[:6]), progress=False)
    assert result.summary["cases"] == "6 train; 2 subjects"
    assert "sub-0_ses-1 stays with sub-0_ses-2" in result.summary["read as"]
    assert densefield.check(tmp_path, subject="none", progress=False).summary["cases"] == "6 train"


@pytest.mark.parametrize("heading", ["PatientName", "MRN", "subject", "Name"])
def test_no_text_that_identifies_a_person_leaves_the_table(tmp_path, heading):
    data = named(tmp_path / "data", "abcd")
    people = ["Quixote^Alonso", "Panza^Sancho", "QUIXOTE^ALONSO", "Toboso^Dulcinea"]
    rows = [
        f"images/{name}.png,masks/{name}.png,{person},1547-09-29,{'test' * (name == 'c')}"
        for name, person in zip("abcd", people, strict=True)
    ]
    (data / "list.csv").write_text("\n".join([f"image,label,{heading},born,split", *rows]))
    result = densefield.check(data / "list.csv", out=tmp_path / "out", progress=False)
    assert ["a (train) and c (test) are of one subject" in error.text for error in result.errors] == [True]
    with (tmp_path / "out/cases.csv").open() as file:
        subjects = {row["case"]: row["subject"] for row in csv.DictReader(file)}
    assert subjects == {"a": "1", "b": "2", "c": "1", "d": "3"}
    written = repr(result).encode() + b"".join(path.read_bytes() for path in (tmp_path / "out").iterdir())
    assert not any(text in written.lower() for text in (b"quixote", b"sancho", b"1547-09"))


def test_a_label_that_validation_lacks_is_an_error_unless_training_cannot_spare_it(tmp_path):
    for holders, errors in {"ab": ["label not in validation"], "a": []}.items():
        named(tmp_path / holders / "train", "abc", with_second=holders)
        named(tmp_path / holders / "val", "v", with_second="")
        assert [error.kind for error in densefield.check(tmp_path / holders, progress=False).errors] == errors
