import pytest
from empty_files import cases_to_predict, files_of, touch

from densefield.datasets.cases import Case
from densefield.datasets.inputs import InputSpec
from densefield.datasets.layouts import open_dataset
from densefield.datasets.loading import load_case
from densefield.datasets.references import pair_files

CLEAN = """case,flair,t1,label,brain_mask,split,subject,age
a,a/f.nii,a/t.nii,a/l.nii,a/m.nii,train,p1,45
b é,b/f.nii,b/t.nii,b/l.nii,b/m.nii,validation,p2,50
c,c/f.nii,c/t.nii,c/l.nii,c/m.nii,test,p3,
"""
HEADER, *ROWS = CLEAN.splitlines()


@pytest.fixture
def table(tmp_path):
    def save(text, name="cases.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    touch(tmp_path, *(f"{case}/{name}.nii" for case in "abc" for name in "ftlm"))
    return save


def test_each_column_has_its_meaning(table, tmp_path):
    dataset = open_dataset(table(CLEAN))
    f, t, label, mask = (tmp_path / f"b/{name}.nii" for name in "ftlm")
    assert dataset.cases[1] == Case("b é", (f, t), label, mask, "2", is_validation=True)
    assert (dataset.channel_names, [case.name for case in dataset.test_cases]) == (("flair", "t1"), ["c"])
    assert not dataset.faults


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n,,,,,,,\n"),
        "MS study, second release\n" + CLEAN,
        "Files such as a/f.nii,,\n" + CLEAN,
        "Study X, a, b, c, d, e, f, g, h, i\n" + CLEAN,
        "\n".join(["CaseID,flair,t1,SegmentationMask,Mask_Brain,Train/Test,PatientID,age", *ROWS]),
        "\n".join(["name,flair,t1,wmh,mask,phase,PTID,age", *ROWS]),
        "MS study,,,,,,,\n,,,,,,,\n" + CLEAN,
        "\n".join([HEADER.upper(), *ROWS]),
        "\n".join(["Case ID, FLAIR, T1, Label Path, Brain Mask, Set, Patient_ID, Age", *ROWS]),
        "\n".join(f",{line},," for line in (HEADER, *ROWS)),
        "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in (HEADER, *ROWS)),
        "\n".join([HEADER, ROWS[2], "# a note", HEADER, *ROWS[:2]]),
        CLEAN.replace("/", "\\").replace("validation", "Val"),
        ("\ufeffsep=;\nScans; all\n;;\n" + "\n".join([HEADER.title(), *ROWS]).replace(",", ";")).replace("\n", "\r\n"),
    ],
)
def test_a_table_is_the_same_however_it_was_saved(table, saved):
    assert open_dataset(table(saved, "Saved.CSV")) == open_dataset(table(CLEAN))


def test_few_columns_will_do(table):
    dataset = open_dataset(table("image,mask\na/f.nii,a/l.nii\nb/f.nii,b/l.nii"))
    assert [(case.name, case.label.name, case.mask) for case in dataset.cases] == [
        ("a", "l.nii", None),
        ("b", "l.nii", None),
    ]
    listed = open_dataset(table("case,channels,label\na,a/f.nii|a/t.nii,a/l.nii"))
    assert files_of(listed.cases) == {"a": ["f.nii", "t.nii", "l.nii"]}


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("validation", "fold 2", "row 3: the cell under split is no split"),
        ("c,c/f", "a,c/f", "a occurs more than once: row 2 and row 4"),
        ("c,c/f", "../c,c/f", "cannot name an output file"),
    ],
)
def test_faults_name_their_rows_and_stop_every_command(table, tmp_path, old, new, fault):
    path = table(CLEAN.replace(old, new))
    assert [fault in found for found in open_dataset(path).faults] == [True]
    for command in (lambda: cases_to_predict([path], InputSpec()), lambda: pair_files(tmp_path / "a", path)):
        with pytest.raises(ValueError, match=r"cases\.csv"):
            command()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n".join(ROWS), "no header"),
        (HEADER, "no header"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        (CLEAN.replace("t1", "FLAIR"), "two columns headed flair"),
        (CLEAN.replace(",t1,", ",,"), "has no heading"),
        (
            CLEAN.replace("split", "a").replace(",age", ",b").replace("45", "val").replace("50", "val"),
            "splits in the columns",
        ),
    ],
)
def test_a_table_that_cannot_be_understood_is_explained(table, text, message):
    with pytest.raises(ValueError, match=message):
        open_dataset(table(text))


def test_prediction_and_scoring_take_the_test_cases_unless_told_otherwise(table, tmp_path):
    path, needs = table(CLEAN), InputSpec(channel_names=("T1", "FLAIR"))
    assert files_of(cases_to_predict([path], needs)) == {"c": ["t.nii", "f.nii", "m.nii"]}
    assert len(cases_to_predict([path], needs, split="all")) == 3
    predicted = touch(tmp_path / "predicted", "c.nii")
    assert [name for name, *_ in pair_files(predicted, path)[0]] == ["c"]
    touch(predicted, "b é.nii")
    assert [name for name, *_ in pair_files(predicted, path)[0]] == ["b é", "c"]
    assert [name for name, *_ in pair_files(predicted, path, split="test")[0]] == ["c"]


@pytest.mark.parametrize(
    ("splits", "is_unclear"), [(("train", "test", ""), True), (("train", "", "test"), False), (("", "test", ""), False)]
)
def test_an_empty_split_that_may_be_a_merged_cell_is_a_fault(table, splits, is_unclear):
    rows = [f"{case}/f.nii,{case}/l.nii,{split}" for case, split in zip("abc", splits, strict=True)]
    faults = open_dataset(table("\n".join(["image,label,split", *rows]))).split_faults
    assert ["follow a validation or test case: 4" in fault for fault in faults] == [True] * is_unclear


def test_a_second_label_map_is_no_channel(table):
    dataset = open_dataset(table(CLEAN.replace("t1", "label_rater2")))
    assert (dataset.channel_names, dataset.left_out) == (("flair",), ("label_rater2",))
    assert dataset.cases[0].label.name == "l.nii"
    assert not any(case.label for case in open_dataset(table(CLEAN.replace("t1", "seg").replace("label", "gt"))).cases)


def test_columns_that_are_not_used_are_named(table):
    dataset = open_dataset(table("image,label,series,age\na/f.nii,a/l.nii,/gone/dcm0,4\nb/f.nii,b/l.nii,/gone/dcm1,5"))
    assert dataset.reading == "label maps from label; not used: series, age"
    assert ["column series seems to hold paths" in doubt for doubt in dataset.doubts] == [True]


def test_an_empty_cell_keeps_its_place_and_fails_its_own_case(table):
    path = table("case,t2,t1,label,label2,subject\na,a/f.nii,a/t.nii,a/l.nii,,\nb,,b/t.nii,b/l.nii,b/m.nii,")
    whole, partial = cases_to_predict([path], InputSpec(channel_names=("t1", "t2")))
    assert [file.name for file in whole.images] == ["t.nii", "f.nii"]
    with pytest.raises(ValueError, match=r"cases\.csv, row 3: the file under t2 does not exist"):
        load_case(partial)


def test_scoring_refuses_a_subject_in_two_splits(table, tmp_path):
    with pytest.raises(ValueError, match=r"cases\.csv: The cases a \(train\) and c \(test\) are of one subject"):
        pair_files(touch(tmp_path / "predicted", "c.nii"), table(CLEAN.replace("test,p3", "test,P1")))


@pytest.mark.parametrize(
    ("heading", "cell", "subjects"),
    [
        ("pseudonym", "p{}", 4),
        ("ID", "10{}", 4),
        ("owner", "x{}", 4),
        ("hospital number", "77{}", 4),
        ("age", "4{}", 0),
        ("scanned", "2021-03-0{}", 0),
        ("site", "s{}", 0),
    ],
)
def test_repeating_identifiers_are_subjects_under_any_heading(table, tmp_path, heading, cell, subjects):
    touch(tmp_path, *(f"{part}/{number}.nii" for part in "il" for number in range(12)))
    rows = [f"i/{number}.nii,l/{number}.nii,{cell.format(number % 4)}" for number in range(12)]
    dataset = open_dataset(table("\n".join([f"image,label,{heading}", *rows])))
    assert len({case.subject for case in dataset.cases} - {None}) == subjects
    assert dataset.cases[0].subject == next(case.subject for case in dataset.cases if case.name == "4")


def test_subjects_in_the_names_outrank_a_guess_at_a_column(table, tmp_path):
    names = [f"patient{number // 4}_visit{number % 4}.nii" for number in range(12)]
    touch(tmp_path, *(f"{part}/{name}" for part in "il" for name in names))
    rows = [f"i/{name},l/{name},s{number // 2}" for number, name in enumerate(names)]
    assert len({case.subject for case in open_dataset(table("\n".join(["image,label,series", *rows]))).cases}) == 3


def test_a_spoiled_cell_makes_no_measurement_the_subject(table, tmp_path):
    touch(tmp_path, *(f"{part}/{number}.nii" for part in "il" for number in range(12)))
    rows = [f"i/{number}.nii,l/{number}.nii,k{number % 4},{40 + number % 6}" for number in range(12)]
    text = "\n".join(["image,label,code,age", *rows]).replace(",40", ",#N/A", 1)
    assert len({case.subject for case in open_dataset(table(text)).cases}) == 4
