import pytest
import torch
from pretend import pretend_cuda


@pytest.fixture
def gpu():
    """The GPU, or a pretended one."""
    if torch.cuda.is_available():
        yield
    else:
        with pretend_cuda():
            yield
