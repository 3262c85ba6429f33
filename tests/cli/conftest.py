import signal

import pytest


@pytest.fixture(autouse=True)
def hearing_ctrl_c():
    """A shell starts a background job with Ctrl-C ignored, and qtool respects that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
