import pytest
import torch

from latentserve.kernels.branches import in_parallel


def test_outside_a_graph_each_branch_runs_once_and_gives_its_result():
    ran = []
    assert in_parallel(lambda: ran.append("main") or 1, lambda: ran.append("side") or 2) == (1, 2)
    assert sorted(ran) == ["main", "side"]


@pytest.mark.gpu
@pytest.mark.parametrize("slow", ["main", "side"])
def test_in_a_graph_branches_follow_what_came_before_and_precede_what_comes_after(slow):
    x = torch.zeros(1 << 16, device="cuda")
    streams = {}

    def branch(name, y, factor):
        streams[name] = torch.cuda.current_stream()
        if name == slow:
            torch.cuda._sleep(1 << 20)
        return y * factor

    def layer(y):
        torch.cuda._sleep(1 << 20)
        y = y + 1
        return torch.add(*in_parallel(lambda: branch("main", y, 2), lambda: branch("side", y, 3)))

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(layer(x))
    assert streams["main"] != streams["side"]
    for value in range(5):
        x.fill_(value)
        graph.replay()
        assert out.eq(25 * value + 30).all()
