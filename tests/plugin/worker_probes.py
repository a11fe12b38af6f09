"""Methods that test_serving.py adds to vLLM's worker, and calls through `/collective_rpc`."""

import torch


class WorkerProbes:
    def negate_an_indexer_head(self):
        """Plants a fault in the selection alone, or takes it out again. CUDA graphs see it too."""
        for name, weight in self.model_runner.model.named_parameters():
            if name.endswith("indexer.wq_b.weight"):
                weight.data[:128].neg_()

    def time_graphs(self):
        """Starts to time every replay of a CUDA graph, on the GPU."""
        self.replays, self.plain_replay = [], torch.cuda.CUDAGraph.replay

        def timed_replay(graph):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            self.plain_replay(graph)
            end.record()
            self.replays.append((start, end))

        torch.cuda.CUDAGraph.replay = timed_replay

    def graph_times(self):
        """Stops the timing, and gives the milliseconds of each replay."""
        torch.cuda.CUDAGraph.replay = self.plain_replay
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in self.replays]
