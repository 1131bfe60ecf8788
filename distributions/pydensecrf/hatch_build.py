"""Makes the package `pydensecrf` from densefield's sources.

It gets a private copy of the engine, so it shares no file with densefield, and neither's version binds the other.
"""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# All that the drop-in imports from the rest of densefield.
PRIVATE_SOURCES = ("engine/**/*.py", "options/__init__.py", "options/base.py", "options/crf.py", "cgroups.py")


class CopySources(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = TemporaryDirectory()
        unpacked = Path(self.root) / "pydensecrf"
        if unpacked.exists():  # in a source distribution, which has no densefield around it
            build_data["force_include"][str(unpacked)] = "pydensecrf"
            return

        project = Path(self.root).resolve().parents[1]
        sources = project / "src" / "densefield"
        texts = {"LICENSE": (project / "LICENSE").read_text(encoding="utf-8"), "_densefield/__init__.py": ""}
        for path in (sources / "pydensecrf").glob("*.py"):
            texts[path.name] = with_own_imports(path)
        for pattern in PRIVATE_SOURCES:
            for path in sources.glob(pattern):
                texts[f"_densefield/{path.relative_to(sources).as_posix()}"] = with_own_imports(path)

        package = Path(self._folder.name)
        for name, text in texts.items():
            (package / name).parent.mkdir(parents=True, exist_ok=True)
            (package / name).write_text(text, encoding="utf-8")
        build_data["force_include"][str(package)] = "pydensecrf"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()


def with_own_imports(module: Path) -> str:
    text = module.read_text(encoding="utf-8")
    text = re.sub(r"\bfrom densefield\.pydensecrf\b", "from pydensecrf", text)
    return re.sub(r"\bfrom densefield\b", "from pydensecrf._densefield", text)
