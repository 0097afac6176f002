"""One message for running out of memory, whichever allocator says so."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

# Torch and pandas raise errors of other types, which only their text marks.
ALLOCATORS = re.compile(r"out of memory|can't allocate memory|not enough memory|bad_alloc", re.IGNORECASE)


@contextmanager
def memory_explained() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        if not (isinstance(error, MemoryError) or ALLOCATORS.search(str(error))):
            raise
        remedy = 'fit with device="cpu"' if "CUDA" in str(error) else "use a machine that has more"
        raise MemoryError(
            f"The data need more memory than is free. Pass fewer rows, choose fewer with columns=, or {remedy}."
        ) from error
