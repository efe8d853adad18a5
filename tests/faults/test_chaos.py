import pytest

from tests.faults import chaos, heavy


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_a_short_chaos_run_loses_nothing(tmp_path, kv_cache_dtype):
    figures, logs = chaos.run(heavy.make_model(tmp_path), kv_cache_dtype, requests=150, faults=12, seed=1)
    print(logs)
    assert not {name: figures[name] for name in chaos.MUST_BE_ZERO if figures[name]}, figures["problems"]
    assert figures["moved_or_retried"] and figures["commits"]
