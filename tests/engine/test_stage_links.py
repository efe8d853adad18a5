from unittest import mock

import torch

from latentserve.engine.distributed import stage_links
from latentserve.models.ranks import Ranks


def test_a_send_is_left_running_unless_it_could_outlive_a_profile(monkeypatch):
    sends = [mock.Mock(), mock.Mock()]
    monkeypatch.setattr(stage_links.dist, "isend", mock.Mock(side_effect=sends))
    link = stage_links.StateLink(mock.Mock(), Ranks(num_stages=2), torch.device("cpu"))
    link.send(torch.ones(3, 8))
    assert [send.wait.call_count for send in sends] == [0, 0]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        link.send(torch.ones(3, 8))
    assert [send.wait.call_count for send in sends] == [1, 1]
