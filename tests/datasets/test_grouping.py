"""Which cases are of one subject: by their names, their folders, a table's column, or as the user states."""

import hashlib
import uuid
from collections import defaultdict

import numpy as np
import pytest
from empty_files import touch

from densefield.datasets.grouping import subject_faults
from densefield.datasets.layouts import open_dataset
from densefield.datasets.subject_names import subjects_in_names

PEOPLE = ["smith", "jones", "garcia", "chen", "novak", "okafor", "rossi", "kim", "weber", "silva", "sato", "ali"]


def groups_of(keys):
    groups = defaultdict(set)
    for name, key in keys.items():
        groups[key or name].add(name)
    return {frozenset(group) for group in groups.values()}


def found(dataset):
    return groups_of({case.name: case.subject for case in dataset.every_case})


def spelled(pattern, first, second):
    return pattern.format(
        a=first,
        b=second,
        n=10 * first + second,
        side=("left", "right", "pre")[second % 3],
        scan=("T1", "T2", "FLAIR")[second % 3],
        machine=("ct", "mr", "pet")[second % 3],
        A="ABCDEFGHIJKLM"[first],
        B="abcdefghijklm"[second],
        person=PEOPLE[first % 12],
    )


def folder(root, names, split=""):
    return touch(root, *(f"{split}{kind}/{name}.png" for name in names for kind in ("images", "labels")))


def table(root, heading, cells, paths=None):
    paths = paths or [f"{number}.png" for number in range(len(cells))]
    rows = [f"c{number},{path},l/{path},{cell}" for number, (path, cell) in enumerate(zip(paths, cells, strict=True))]
    (root / "cases.csv").write_text("\n".join([f"case,image,label,{heading}", *rows]), encoding="utf-8")
    return root / "cases.csv"


@pytest.mark.parametrize("count", [3, 12])
@pytest.mark.parametrize(
    "pattern",
    [
        "sub-{a:02}_ses-{b}",
        "sub-{A}x_ses-{side}_T1w",
        "sub-control{a}_acq-{B}",
        "ses-{b}_sub-{a:02}",
        "patient{a:03}_frame{b:02}",
        "PATIENT {a} VISIT {b}",
        "Patient{a:02}Frame{b}",
        "Subject{A}_{b}",
        "Patient_{A}_E{B}",
        "patient_{A}X{a:02}_{machine}",
        "patient200{a}_{b}",
        "patient.{a}.{n}",
        "img{n}_patient{a}",
        "{machine}_patient{a}",
        "{scan}_case{a}",
        "case{a}_{side}",
        "case{a}{B}",
        "case{a}scan{b}",
        "{side}_{a}",
        "vol{a}_slice{n:03}",
        "vol{A}_slice{b}",
        "slice{b}_vol{a}",
        "liver_{a}_z{b}",
        "P{a}-{scan}",
        "P{a}T{b}",
        "P{a}_2021-03-0{b}",
        "2021-03-0{b}_mouse{a}",
        "rat{a}_data{n}",
        "BraTS-GLI-{a:05}-{b:03}",
        "BraTS2021_{a:05}_{b}",
        "OAS1_{a:04}_MR{b}",
        "TCGA-A7-A1{A}E-01Z-00-DX{b}",
        "site1_{a:03}_{B}",
        "{a:04}_{n:07}",
        "{person}_{side}",
        "{person}_visit{b}",
        "Paciente{a}-{b}",
        "患者{a}_{b}",
    ],
)
def test_a_subject_is_found_in_the_names(pattern, count):
    subjects = {spelled(pattern, subject, scan): subject for subject in range(1, count + 1) for scan in (1, 2, 3)}
    assert groups_of(subjects_in_names(subjects)) == groups_of(subjects)


@pytest.mark.parametrize(
    "pattern",
    [
        "hippocampus_{n:03}",
        "img_{n:04}",
        "patient{n}",
        "{person}_{b}",
        "{person}_patch{b}",
        "tile_{a}_{b}",
        "site{a}_{b:03}",
        "site{A}_patient{b}",
        "Centre {a} patient {b}",
        "{person}_case{b}",
        "H{a}_{b:03}",
        "{a:02}_{b:03}",
        "2021-03-0{a}_{b:03}",
        "0{a}.03.2021 {b}",
        "2021030{a}_{b:03}",
        "21030{a}_{b:03}",
        "2021_0{a}_{b:03}",
        "IMG_2021030{a}_1200{b:02}",
        "scan_2021-03-0{a}_12-30-{b:02}",
        "patient_2021030{a}_{b}",
        "20210304T10{a}500_{b}",
        "200{a}_{b:06}",
        "case_200{a}_{b:03}",
        "BraTS2021_{n:05}",
        "OCTA500_{n}",
        "T1_{n}",
        "p53_{n}",
        "mouse_brain_{n}",
        "rat_40x_{n}",
        "1.2.840.11361{a}.2.{n}",
    ],
)
def test_sites_dates_breeds_and_counters_are_no_subjects(pattern):
    names = [spelled(pattern, group, number) for group in range(1, 5) for number in range(1, 10)]
    assert len(set(subjects_in_names(names).values())) == len(names)


@pytest.mark.parametrize("pattern", ["embryo{a}_{b}", "vol{a}_{b:03}", "P{a}_{b}", "10{a}_{b}", "{a}_slice{b}"])
def test_a_few_subjects_with_many_cases_are_no_sites(pattern):
    subjects = {spelled(pattern, subject, scan): subject for subject in (1, 2, 3) for scan in range(12)}
    assert groups_of(subjects_in_names(subjects)) == groups_of(subjects)


def test_random_identifiers_are_no_subjects():
    generator = np.random.default_rng(0)
    letters = list("abcdefghijklmnopqrstuvwxyz0123456789")
    for make in (
        lambda number: hashlib.sha256(bytes(number)).hexdigest(),
        lambda _: str(uuid.UUID(bytes=generator.bytes(16))),
        lambda _: "cju" + "".join(generator.choice(letters, 22)),
    ):
        names = [make(number) for number in range(1000)]
        assert len(set(subjects_in_names(names).values())) == len(names)


def test_letter_case_separators_and_leading_zeros_do_not_part_a_subject():
    names = ["Patient-01 left", "patient1_right", "PATIENT_001.pre", "patient10_left"]
    assert groups_of(subjects_in_names(names)) == {frozenset(names[:3]), frozenset(names[3:])}


@pytest.mark.parametrize("pattern", ["slice_{:03}", "vol7_slice{:03}", "vol7_{}", "z{}", "brain-Frame{}"])
def test_the_slices_of_one_volume_are_one_subject(tmp_path, pattern):
    dataset = open_dataset(folder(tmp_path, [pattern.format(number) for number in range(12)]))
    assert len(found(dataset)) == 1
    assert dataset.reading == "all the cases as one subject, from the names"


def test_the_grouping_is_described_and_none_undoes_it(tmp_path):
    folder(tmp_path, ["p1_left", "p1_right", "p2_left"])
    assert open_dataset(tmp_path).reading == "2 subjects from the names, so that p1_left stays with p1_right"
    assert [case.subject for case in open_dataset(tmp_path).cases] == ["1", "1", "2"]
    assert [case.subject for case in open_dataset(tmp_path, subject="none").cases] == [None] * 3


def test_the_names_of_the_subjects_folders_count_too(tmp_path):
    touch(tmp_path, *(f"B-{n:05}-00{k}/{role}.nii" for n in range(4) for k in (0, 1) for role in ("t1", "seg")))
    assert [case.subject for case in open_dataset(tmp_path).cases] == list("11223344")


@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        ("patient{a}/img_{n}.png", 4),
        ("train/sub-{a}/ses-{b}/anat/T1.nii", 4),
        ("vol{a}/slice{n}.png", 4),
        ("site{a}/img_{n}.png", 12),
        ("{person}/{b}.png", 12),
    ],
)
def test_a_tables_paths_may_hold_the_subjects(tmp_path, pattern, count):
    paths = [spelled(pattern, subject, scan) for subject in range(4) for scan in range(3)]
    assert len(found(open_dataset(table(tmp_path, "age", range(12), paths)))) == count


@pytest.mark.parametrize(
    "heading",
    [
        *("Patient ID (anon)", "study_subject_id", "anonymized_patient_id", "participant_id", "src_subject_id"),
        *("USUBJID", "PTID", "RID", "eid", "MRN", "record_id", "bcr_patient_barcode", "0010|0020 PatientID"),
        *("PatientName", "Patient's Name", "Patientennummer", "Pat.-Nr.", "Numéro de patient", "ID del paciente"),
        *("Patiëntnummer", "Proband", "sujet", "患者ID", "ID пациента", "환자번호", "Animal #", "subject_id_clean"),
    ],
)
def test_a_column_of_subjects_is_known_by_its_heading(tmp_path, heading):
    dataset = open_dataset(table(tmp_path, heading, ["Doe^Jo", "x7", "DOE JO^^", "X-7\u200b"]))
    assert [case.subject for case in dataset.cases] == list("1212")


@pytest.mark.parametrize(
    "heading",
    [
        *("PatientAge", "patient_sex", "PatientBirthDate", "Patient Position", "patient_notes", "age of patient"),
        *("subject_group", "inpatient", "number of patients", "IssuerOfPatientID", "site_id", "rater", "study_id"),
    ],
)
def test_a_column_about_the_subjects_does_not_group_them(tmp_path, heading):
    assert len(found(open_dataset(table(tmp_path, heading, "abab")))) == 4


def test_an_identifier_outranks_a_name_and_a_placeholder_groups_nothing(tmp_path):
    assert len(found(open_dataset(table(tmp_path, "PatientName,PatientID", ["a,1", "a,2", "b,3", "b,3"])))) == 3
    assert len(found(open_dataset(table(tmp_path, "PatientName", ["Anonymous"] * 4)))) == 4
    assert len(found(open_dataset(table(tmp_path, "subject", ["rock"] * 4)))) == 1


def test_any_column_can_be_stated_or_none(tmp_path):
    path = table(tmp_path, "Litter (F1),cage_no,subject", ["a,1,1", "a,1,2", "a,2,3", "a,2,3"])
    counts = {
        subject: len(found(open_dataset(path, subject=subject))) for subject in ("litter (F1)", "Cage No", "none")
    }
    assert counts == {"litter (F1)": 1, "Cage No": 2, "none": 4}


@pytest.mark.parametrize("pattern", ["^[a-z]+", r"(\w+?)_\d", "(ANN|bob)"])
def test_a_pattern_states_the_subjects(tmp_path, pattern):
    dataset = open_dataset(folder(tmp_path, ["ann_1", "Ann_2", "bob_1"]), subject=pattern)
    assert found(dataset) == {frozenset({"ann_1", "Ann_2"}), frozenset({"bob_1"})}


def test_a_pattern_may_match_a_folder(tmp_path):
    path = table(tmp_path, "age", range(3), ["ann/1.png", "ann/2.png", "bob/3.png"])
    assert [case.subject for case in open_dataset(path, subject="^(.*)/").cases] == list("112")


@pytest.mark.parametrize(
    ("subject", "message"),
    [
        (r"sub-1", "matches nothing in sub-2_a, sub-2_b"),
        ("sub-*", "the same text in every case"),
        ("*_a", "no regular expression"),
        (3, "subject is 3"),
    ],
)
def test_a_pattern_that_cannot_group_the_cases_is_refused(tmp_path, subject, message):
    with pytest.raises(ValueError, match=message):
        open_dataset(folder(tmp_path, ["sub-1_a", "sub-1_b", "sub-2_a", "sub-2_b"]), subject=subject)


@pytest.mark.parametrize(
    ("training", "split", "others", "is_fault"),
    [
        (["p1_left", "p2_left"], "val", ["p1_right"], True),
        (["p1_left", "p2_left"], "test", ["p1_right"], True),
        (["p1_left", "p1_right"], "test", ["p1_pre", "p2_pre"], True),
        (["p1_left", "p1_right"], "val", ["p2_left"], False),
        (["case1_left", "case2_left"], "test", ["case1_left"], False),  # each split counts from 1
        (["slice1", "slice2"], "val", ["slice3"], False),
    ],
)
def test_a_subject_in_two_splits_is_a_fault(tmp_path, training, split, others, is_fault):
    faults = subject_faults(open_dataset(folder(folder(tmp_path, training, "train/"), others, f"{split}/")))
    assert ["p1_left (train) and p1_" in fault for fault in faults] == [True] * is_fault


def test_a_case_with_no_subject_is_a_fault(tmp_path):
    (fault,) = subject_faults(open_dataset(table(tmp_path, "subject", ["a", "", "b"])))
    assert "no subject for c1" in fault


@pytest.mark.parametrize(("prefix", "faults"), [("", 0), ("case_", 0), ("patient", 3)])
def test_a_split_at_the_end_of_a_name_may_number_its_cases_anew(tmp_path, prefix, faults):
    for split in ("train", "test"):
        folder(tmp_path, [f"{prefix}00{number}_{split}" for number in range(3)], f"{split}/")
    assert len(subject_faults(open_dataset(tmp_path))) == faults
