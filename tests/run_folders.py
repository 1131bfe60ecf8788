"""Reads what `train` and `compare` leave in their folders."""

import csv


def csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def contents(folder):
    """The bytes of every file, and False for every folder."""
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
