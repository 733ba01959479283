"""The barrier among the blocks of a team, on a counter in global memory that only grows."""

from rnnprims.cuda.codegen import ptx
from rnnprims.cuda.codegen.jit import device

# A poll is a round trip to L2, so this is several seconds. Unlike a clock, the count stands still
# while another process has the GPU.
_MOST_POLLS = 1 << 25


@device
def team_arrive(counter: int) -> None:
    """The first half of a barrier for the blocks of a team. `sync_threads` orders a block's stores
    before the release, and the acquire before its loads, so only one thread uses the counter."""
    ptx.sync_threads()
    if ptx.thread_index() == 0:
        ptx.arrive(counter)


@device
def team_wait(counter: int, expected: int) -> None:
    """The second half: waits for `expected` arrivals in all. If a block never arrives, the launch
    ends with an error rather than hang the GPU."""
    if ptx.thread_index() == 0:
        polls = 0
        while ptx.arrivals(counter) < expected:
            polls += 1
            ptx.trap(polls == _MOST_POLLS)
    ptx.sync_threads()
