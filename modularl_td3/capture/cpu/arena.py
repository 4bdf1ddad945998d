"""Places a program's buffers in one block of memory, where those that are done with make room."""

from collections import defaultdict

from modularl_td3.capture.cpu.steps import Buffer

ALIGNMENT = 64  # bytes: a cache line, and the widest vector


def place(uses: list[list[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """Take the buffers that each step uses. Return their offsets and the size of the block."""
    last_use = {buffer: position for position, used in enumerate(uses) for buffer in used}
    offsets: dict[Buffer, int] = {}
    free: dict[int, list[int]] = defaultdict(list)  # by size; the last is likeliest to be cached
    sizes: dict[Buffer, int] = {}
    end = 0
    for position, used in enumerate(uses):
        own = [buffer for buffer in dict.fromkeys(used) if buffer.storage is None]
        for buffer in own:
            if buffer in offsets:
                continue
            size = -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT
            fitting = [n for n, places in free.items() if places and size <= n <= 4 * size]
            sizes[buffer] = min(fitting, default=size)
            if fitting:
                offsets[buffer] = free[sizes[buffer]].pop()
            else:
                offsets[buffer], end = end, end + size
        for buffer in own:
            if last_use[buffer] == position:
                free[sizes[buffer]].append(offsets[buffer])
    return offsets, end
