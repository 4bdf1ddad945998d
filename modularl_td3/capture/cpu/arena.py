"""Places a program's buffers in one block of memory, and reuses what is no longer needed."""

from collections import defaultdict
from typing import NamedTuple

from modularl_td3.capture.cpu.steps import Buffer

ALIGNMENT = 64  # bytes: a cache line, and the widest vector
LARGE = 2**20  # bytes: so much memory is worth a wait


class Block(NamedTuple):
    offset: int
    size: int
    users: int = 0  # a bit for each step
    lane: float | None = None


def place(
    uses: list[list[Buffer]], ancestors: list[int], lanes: list[float | None]
) -> tuple[dict[Buffer, int], int]:
    """Take the buffers that each step uses. Return their offsets and the size of the whole.

    A step reuses only the memory of its `ancestors`, as other steps may run at the same time,
    and only that of its own lane, which is in its own core's cache.
    """
    users: dict[Buffer, int] = defaultdict(int)
    for position, used in enumerate(uses):
        for buffer in used:
            users[buffer] |= 1 << position
    blocks: dict[Buffer, Block] = {}
    free: list[Block] = []  # the last is likeliest to be cached
    end = 0
    for position, used in enumerate(uses):
        own = [buffer for buffer in dict.fromkeys(used) if buffer.storage is None]
        for buffer in (buffer for buffer in own if buffer not in blocks):
            size = -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT
            fitting = (
                block
                for block in reversed(free)
                if size <= block.size <= 4 * size
                if size >= LARGE
                or (block.lane == lanes[position] and not block.users & ~ancestors[position])
            )
            if block := min(fitting, key=lambda block: block.size, default=None):
                free.remove(block)
            else:
                block, end = Block(end, size, lane=lanes[position]), end + size
            blocks[buffer] = block._replace(users=users[buffer])
        free += [blocks[buffer] for buffer in own if users[buffer] >> position == 1]
    return {buffer: block.offset for buffer, block in blocks.items()}, end
