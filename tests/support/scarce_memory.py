"""Calls under a limit on GPU memory."""

import itertools

import torch


def run_with_growing_room(call, step, after_failure):
    """Allows `step` more bytes after each failure, of which there must be one."""
    total = torch.cuda.mem_get_info()[1]
    for room in itertools.count(0, step):
        assert room < 4 << 30
        torch.cuda.empty_cache()
        # Takes up the gaps in the memory that the allocator holds.
        gaps = [
            torch.empty(block["size"], dtype=torch.uint8, device="cuda")
            for segment in torch.cuda.memory_snapshot()
            for block in segment["blocks"]
            if block["state"] == "inactive" and block["size"] > 1 << 20
        ]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / total)
        try:
            result = call()
            break
        except torch.OutOfMemoryError:
            pass
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
            gaps.clear()
        after_failure()
    assert room > 0
    return result
