import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ON_A_SCREEN = ["xvfb-run", "--auto-servernum", "--server-args=-screen 0 1400x1000x24", sys.executable]


def test_the_plugin_in_a_real_viewer():
    """In a process of its own, since Qt cannot be unloaded and other tests fork."""
    if not shutil.which("xvfb-run"):
        pytest.skip("needs Xvfb")
    start_qt = "from PyQt6.QtWidgets import QApplication; QApplication([])"
    if subprocess.run([*ON_A_SCREEN, "-c", start_qt], capture_output=True).returncode:
        pytest.skip("needs PyQt6 and the system libraries that .ci/run lists")
    tests = ["-m", "pytest", "-q", str(Path(__file__).parent / "viewer")]
    result = subprocess.run([*ON_A_SCREEN, *tests], capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
