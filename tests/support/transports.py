"""Marks that run a test with each transport. Those for a GPU skip where there is none."""

import pytest

MEMFD = pytest.param("memfd")
VMM = pytest.param("vmm", marks=pytest.mark.gpu)
IPC = pytest.param("ipc", marks=pytest.mark.gpu)
every_transport = pytest.mark.parametrize("transport", [MEMFD, VMM, IPC])
descriptor_transports = pytest.mark.parametrize("transport", [MEMFD, VMM])
