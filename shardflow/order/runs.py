"""Shuffles small items as short runs of neighbours, so that one request can fetch a whole run."""

import numpy as np

from shardflow.order.permutation import derive, permute, scramble

_MIN_LANES = 128


def lane_count(global_batch: int) -> int:
    """A multiple of the batch, so that a lane stays in one slot and one rank reads the whole of each run."""
    return -(-_MIN_LANES // global_batch) * global_batch


def shuffle_in_runs(positions: np.ndarray, size: int, key: int, run_length: int, lanes: int) -> np.ndarray:
    """The item at each position of a shuffle of range(size).

    Positions are dealt to `lanes` in turn, and each lane works through its own sequence of runs. A batch
    therefore draws on as many places as it has slots, and neighbours come `lanes` positions apart.
    """
    depth_of_all, longer_lanes = divmod(size, lanes)
    run_length = min(run_length, depth_of_all // 2)
    if run_length < 2:
        return permute(positions, size, key)
    depth, lane = np.divmod(positions, lanes)
    # Lanes start at different points of a run, which spreads requests and memory evenly over the steps.
    depth += (scramble(lane, key) % np.uint64(run_length)).astype(np.int64)
    depth %= depth_of_all + (lane < longer_lanes)
    run, within = np.divmod(lane * depth_of_all + np.minimum(lane, longer_lanes) + depth, run_length)
    whole = run < size // run_length
    run[whole] = permute(run[whole], size // run_length, key)
    return (run * run_length + within + derive(key) % size) % size
