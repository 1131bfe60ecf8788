import re
import shlex
import subprocess
import sys

import pytest

from densefield.cli import app

COMMON = {
    "propagate": {"--out", "--unlabelled"},
    "demo": {"--out", "--minutes"},
    "check": {"--out"},
    "train": {"--out", "--minutes", "--steps", "--test-share", "--crf", "--encoder", "--resume"},
    "predict": {"--out", "--probabilities"},
    "evaluate": {"--out", "--labels"},
    "refine": {"--out", "--image", "--kind", "--settings"},
    "tune": {"--out", "--labels", "--image", "--trials"},
    "compare": {"--out", "--methods", "--splits", "--minutes"},
    "simulate": {"--out"},
}


@pytest.fixture(params=[name for name in app if not name.startswith("-")])
def name(request):
    return request.param


@pytest.fixture
def shown(command, capsys, name):
    command(name, "--help")
    return capsys.readouterr().out


def test_the_example_is_a_valid_call_on_one_line(name, shown):
    (example,) = re.findall("^Example: densefield (.*)$", shown, re.MULTILINE)
    called, *_ = app.parse_args(shlex.split(example), exit_on_error=False)
    assert called.__name__ == name


def test_a_few_common_options_come_first(name, shown):
    first = next(panel for panel in shown.split("╭─ ")[1:] if not panel.startswith("Arguments"))
    listed = set(re.findall(r"^│ [ *]{0,3}(--[\w-]+)", first, re.MULTILINE))
    assert first.startswith("Common options")
    assert COMMON[name] <= listed
    assert len(listed) <= 12


def test_no_help_loads_a_slow_library():
    code = f"""
import sys
from densefield.cli import main
for words in [[], *([name] for name in {list(COMMON)})]:
    main([*words, "--help"])
assert not {{"torch", "numpy", "pydantic"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
