import os
import tempfile

import pytest

os.environ["NAPARI_CONFIG"] = f"{tempfile.mkdtemp()}/settings.yaml"  # so that a developer's own stay as they are


@pytest.fixture(scope="session")
def _window():
    from viewer_user import User

    user = User()
    yield user
    user.viewer.close()


@pytest.fixture
def user(_window):
    """A user at an empty viewer with a new panel. An error that the test has not taken fails it."""
    from napari.utils.notifications import notification_manager

    notification_manager.records.clear()
    _window.open_panel()
    yield _window
    _window.wait()
    assert not _window.take_errors()
    _window.close_panel()
    _window.clear_layers()
