"""Make an environment with every dependency at its lower bound, and check that installing densefield changes none.

python tests/oldest.py FOLDER
"""

import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXTRA = "test-without-viewer"  # napari needs newer releases of several packages than densefield does


def lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    requirements = list(project["dependencies"])
    for extra, more in project["optional-dependencies"].items():
        if extra != "napari":
            requirements += more
    return [requirement.replace(">=", "==") for requirement in requirements if ">=" in requirement]


def main():
    folder = Path(sys.argv[1])
    venv.create(folder, with_pip=True)

    def pip(*arguments):
        return subprocess.run(
            [folder / "bin/python", "-m", "pip", *arguments], check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    bounds = folder / "bounds.txt"
    bounds.write_text("\n".join(lower_bounds()), encoding="utf-8")
    pip("install", "--requirement", bounds)
    before = set(pip("freeze", "--exclude-editable").splitlines())
    pip("install", "--editable", f"{ROOT}[cluster,dicom,explain,timm,zarr]")
    changed = before - set(pip("freeze", "--exclude-editable").splitlines())
    if changed:
        sys.exit(f"Installing densefield replaced {', '.join(sorted(changed))}.")
    pip("install", "--constraint", bounds, "--editable", f"{ROOT}[{EXTRA}]")


if __name__ == "__main__":
    main()
