import json

import pytest

from tests.shapes import SHAPES


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def shape(tmp_path_factory):
    """A tiny model's config alone, for --load-format dummy."""
    config = json.loads((SHAPES / "deepseek-v2-lite" / "config.json").read_text())
    config |= {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 4, "n_routed_experts": 8}
    config |= {"max_position_embeddings": 1024, "eos_token_id": 1}
    folder = tmp_path_factory.mktemp("shape")
    (folder / "config.json").write_text(json.dumps(config))
    return folder
