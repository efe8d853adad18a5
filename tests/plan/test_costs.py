import statistics
from dataclasses import replace

import pytest

from benchmarks.plan_estimates import (
    MEASURED,
    Row,
    best_fit,
    error,
    estimate_ms,
    measure,
    read_rows,
    write_rows,
)
from latentserve.config.model_spec import read_spec
from latentserve.config.settings import WorkerSettings
from latentserve.plan.cards import CARDS
from latentserve.plan.costs import FIT, Costs, Layout
from latentserve.plan.memory import rank_memory
from tests.shapes import SHAPES

LITE, CUT, CUT_FP8 = (
    SHAPES / f"deepseek-{name}" for name in ("v2-lite", "v3.2-4-layers", "v3.2-4-layers-fp8")
)
ROWS = read_rows()


def test_the_constants_are_the_best_fit_and_no_checked_shape_had_a_part_in_it():
    fitted = {row.shape for row in ROWS if row.use == "fit"}
    assert best_fit(ROWS) == FIT, "Run `python -m benchmarks.plan_estimates --fit`."
    assert not fitted & {row.shape for row in ROWS if row.use != "fit"}


@pytest.mark.parametrize(("use", "median", "largest"), [("fit", 5, 8), ("check", 10, 40), ("older", 4, 24)])
def test_errors_are_what_the_docs_say(use, median, largest):
    percents = [100 * abs(error(row)) for row in ROWS if row.use == use]
    assert (round(statistics.median(percents)), round(max(percents))) == (median, largest)


def test_only_short_prompts_at_a_client_are_far_off_and_by_the_hosts_few_milliseconds():
    for row in ROWS:
        if row.timed_at == "client" and row.phase == "prefill" and row.tokens <= 1024:
            assert 4 <= round(row.ms - estimate_ms(row)) <= 10
        else:
            assert round(100 * abs(error(row))) <= 24


def test_measurements_are_written_as_they_are_read(tmp_path):
    write_rows(ROWS, tmp_path / MEASURED.name)
    assert read_rows(tmp_path / MEASURED.name) == ROWS


@pytest.mark.gpu
def test_rows_are_timed_again_as_passes():
    cases = ("decode", 2, 256), ("prefill", 1, 256)
    old = [Row("older", CUT_FP8.name, "h100", "client", *case, drafts=0, ms=0.0) for case in cases]
    new = measure(old)
    assert all(row.ms > 0 for row in new)
    assert [replace(row, ms=0.0) for row in new] == [replace(r, use="check", timed_at="pass") for r in old]


def test_a_long_prompt_costs_what_its_chunks_add_up_to():
    spec = read_spec(CUT_FP8)
    costs = Costs(
        spec, Layout(CARDS["h100"], 1, 1, 8, 50e9), rank_memory(CUT_FP8, spec, WorkerSettings(model=""))
    )
    steps = [costs.prefill(512, start + 512, cached=start).seconds for start in range(0, 131072, 512)]
    assert steps[-1] > 1.5 * steps[0]
    assert costs.prefill(512, 131072).seconds == pytest.approx(statistics.mean(steps), rel=0.01)


def test_tensor_parallel_traffic_is_two_ring_sums_a_layer():
    spec = read_spec(LITE)
    memory = rank_memory(LITE, spec, WorkerSettings(model="", tensor_parallel_size=4))
    inside, across = (Costs(spec, Layout(CARDS["h100"], 4, 1, gpus, 50e9), memory) for gpus in (4, 2))
    per_token = (1 + 2 * 27) * 2 * (3 / 4) * 2048 * 2
    assert inside.collective_bytes() == per_token
    assert (inside.decode(8, 1000).network_bytes, across.decode(8, 1000).network_bytes) == (0, 8 * per_token)
    assert across.decode(8, 1000).seconds > inside.decode(8, 1000).seconds


@pytest.mark.parametrize(
    ("shape", "card", "token_bytes"),
    [(CUT_FP8, "h100", 7168 + 56 * 4), (CUT_FP8, "a100", 2 * 7168), (CUT, "h100", 2 * 7168)],
)
def test_tokens_reach_fp8_experts_in_fp8_where_the_card_has_it(shape, card, token_bytes):
    spec = read_spec(shape)
    costs = Costs(
        spec, Layout(CARDS[card], 1, 2, 8, 50e9), rank_memory(shape, spec, WorkerSettings(model=""))
    )
    picks_and_weights, sums = 8 * (4 + 4), 2 * 7168
    assert costs.collective_bytes() == token_bytes + picks_and_weights + sums  # in its one layer of experts
