"""Times functions under graph replay, with nothing of theirs in L2."""

import time
from random import Random
from statistics import median

import torch

EVICTED_BYTES, N_REPEATS, N_REPLAYS, N_RUNS = 192 << 20, 4, 15, 5


def random_bf16(*shape, deviation=1.0):
    return torch.empty(shape, dtype=torch.bfloat16).normal_(0, deviation)


def relative_error(ours, theirs):
    return ((ours.float() - theirs.float().view(ours.shape)).norm() / theirs.float().norm()).item()


def microseconds(functions):
    """What each function adds to a series of evictions. They take turns at random, so that all meet the same clocks."""
    evicted = torch.ones(EVICTED_BYTES // 4)
    graphs = []
    for function in [lambda: None, *functions]:
        evicted.sum()
        function()
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], stream=torch.cuda.current_stream()):
            for _ in range(N_REPEATS):
                evicted.sum()
                function()

    shuffled = Random(0)
    turns = [turn for _ in range(N_REPLAYS) for turn in shuffled.sample(range(len(graphs)), len(graphs))]
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(turns) + 1)]
    for mark, turn in zip(marks, turns, strict=False):
        mark.record()
        graphs[turn].replay()
    marks[-1].record()
    torch.cuda.synchronize()
    spans = [1000 * a.elapsed_time(b) / N_REPEATS for a, b in zip(marks, marks[1:], strict=False)]
    idle, *times = (
        median(span for span, turn in zip(spans, turns, strict=True) if turn == i) for i in range(len(graphs))
    )
    return [x - idle for x in times]


def wall_milliseconds(function):
    """For what no graph can hold."""
    times = []
    for _ in range(N_RUNS + 1):
        start = time.perf_counter()
        function()
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return median(times[1:])


def print_speedup(title, ours, theirs, core=None, goal=1):
    """Prints how many times as fast `ours` is. `core` is the peer's own kernel, without the steps around it."""
    our_time, their_time, *core_time = microseconds([ours, theirs, *([core] if core else [])])
    line = f"{title:52} glim {our_time:8.1f} us, peer {their_time:8.1f}: {their_time / our_time:.2f}x (goal {goal:.2f}x)"
    print(
        "\n" + line + "".join(f"; its core {x:8.1f}: {x / our_time:.2f}x" for x in core_time),
        end=" ",
    )
