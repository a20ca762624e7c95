import fcntl
import os

import pytest

from levelfleet.transport.shared_memory import Borrower, Lender


def test_frames_are_shared_on_a_python_that_has_no_names_for_memory_files(monkeypatch):
    """As conda-forge's has not."""
    for module in (os, fcntl):
        for name in dir(module):
            if name.startswith(("memfd", "MFD_")) or "_SEAL" in name:
                monkeypatch.delattr(module, name)
    lender = Lender(shards=1)
    (frames := lender.allocate((2**17,), "uint8"))[:] = 7
    place = lender.place_of(frames)
    assert (Borrower(shards=1).borrow(place, frames.size) == 7).all()
    assert not os.get_inheritable(place.descriptor)
    with pytest.raises(PermissionError):
        os.ftruncate(place.descriptor, 0)
