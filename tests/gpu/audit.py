"""Makes Triton's interpreter fail on what it would let pass and a GPU would not: stray accesses, and races.

The interpreter runs programs one after another. That is a fair test only if their order cannot matter.
"""

from dataclasses import replace

import numpy as np
import torch
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, interpreter_builder


def audit_launches(monkeypatch):
    extents, reads, writes = [], [], []

    def watch(method, mask_position, log):
        original = getattr(InterpreterBuilder, method)

        def access(builder, pointers, *others):
            addresses = pointers.data[others[mask_position].data.astype(bool)].astype(np.int64)
            if addresses.size:
                low, high = addresses.min(), addresses.max()
                assert any(start <= low and high < stop for start, stop in extents), "an access is out of bounds"
                log.append(np.stack([addresses, np.full_like(addresses, hash(builder.grid_idx))]))
            return original(builder, pointers, *others)

        monkeypatch.setattr(InterpreterBuilder, method, access)

    def launch(kernel, *arguments, run=InterpretedFunction.run, **options):
        tensors = list(filter(torch.is_tensor, arguments))
        assert all(tensor.is_contiguous() for tensor in tensors)
        extents[:] = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        reads[:] = writes[:] = [np.zeros((2, 0), np.int64)]
        run(kernel, *arguments, **options)
        (read, reader), (written, writer) = np.hstack(reads), np.hstack(writes)
        assert len(np.unique(written)) == len(written), "an address is written twice"
        order, changed = written.argsort(), np.isin(read, written, kind="sort")
        author = writer[order[written.searchsorted(read[changed], sorter=order)]]
        assert (author == reader[changed]).all(), "a program reads what another writes"

    # Outside debug mode, the interpreter spends a fifth of its time on overflow checks whose results it drops.
    monkeypatch.setattr(interpreter_builder, "options", replace(interpreter_builder.options, sanitize_overflow=False))
    watch("create_masked_load", 0, reads)
    watch("create_masked_store", 1, writes)
    monkeypatch.setattr(InterpretedFunction, "run", launch)
