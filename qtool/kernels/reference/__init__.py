"""The NumPy backend. It defines the result of every kernel, bit for bit."""

from qtool.kernels.reference.backend import ReferenceBackend


def create(threads: int | None, device: str | None) -> ReferenceBackend:
    return ReferenceBackend()
