import pytest
import torch

no_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, no_cuda])])
def device(request, monkeypatch):
    """The CPU takes the captured path through the recorder, so that these tests cannot rot."""
    if request.param == "cpu":
        monkeypatch.setenv("LEVELFLEET_CAPTURE", "recorder")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield request.param
    torch.set_num_threads(threads)
