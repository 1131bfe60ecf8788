"""Layouts are recognised by file names alone, so their tests need only empty files."""

from densefield.datasets.inputs import find_cases


def cases_to_predict(*arguments, **options):
    return find_cases(*arguments, **options)[0]


def touch(folder, *names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def files_of(cases):
    return {case.name: [path.name for path in case.files] for case in cases}
