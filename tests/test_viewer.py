import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(not shutil.which("xvfb-run"), reason="needs Xvfb")
def test_the_plugin_in_a_real_viewer():
    """In a process of its own, since Qt cannot be unloaded and other tests fork."""
    screen = ["xvfb-run", "--auto-servernum", "--server-args=-screen 0 1400x1000x24"]
    tests = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).parent / "viewer")]
    result = subprocess.run([*screen, *tests], capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
