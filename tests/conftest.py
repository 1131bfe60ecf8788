import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("DENSEFIELD_DATA")
    if not folder:
        pytest.skip("set DENSEFIELD_DATA to the folder of real data sets")
    return Path(folder)
