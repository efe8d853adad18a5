"""Print the times that `latentserve plan` estimates beside those in measured_passes.csv.

    python -m benchmarks.plan_estimates                  # needs no GPU
    python -m benchmarks.plan_estimates --fit            # with the constants that suit the `fit` rows best
    python -m benchmarks.plan_estimates --measure h200   # first time that card's rows again, on this GPU

A row's `use` is `fit` if the constants of latentserve/plan/costs.py are fitted to it, `check` if it is held
out, and `older` if it is held out and was timed with the kernels of release 0.1.0. It was `timed_at` the
model's `pass`, by benchmarks.model_passes, or at a `client`, by benchmarks.side_by_side or
benchmarks.service. A client also waits for the gateway, which no estimate counts.
"""

import argparse
import csv
import functools
import itertools
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, fields, replace
from pathlib import Path

import torch

from latentserve.config.model_spec import read_spec
from latentserve.config.settings import WorkerSettings
from latentserve.engine.startup.build import CHUNK_TOKENS
from latentserve.plan.cards import CARDS
from latentserve.plan.costs import FIT, Costs, Fit, Layout
from latentserve.plan.memory import rank_memory

MEASURED = Path(__file__).with_name("measured_passes.csv")
SHAPES = Path(__file__).with_name("shapes")
GRID_STEP = Fit(read=0.01, arithmetic=0.01, launch_seconds=0.1e-6, piece_seconds=10e-6)


@dataclass(frozen=True)
class Row:
    use: str
    shape: str
    card: str
    timed_at: str
    phase: str
    batch: int
    tokens: int  # of each request's context, or of the prompt
    drafts: int
    ms: float


def read_rows(path: Path = MEASURED) -> list[Row]:
    with path.open(newline="") as file:
        return [Row(*(f.type(line[f.name]) for f in fields(Row))) for line in csv.DictReader(file)]


def write_rows(rows: Sequence[Row], path: Path = MEASURED) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, [field.name for field in fields(Row)], lineterminator="\n")
        writer.writeheader()
        writer.writerows(map(asdict, rows))


@functools.cache
def _costs(shape: str, card: str, drafts: int) -> Costs:
    config = json.dumps({"num_speculative_tokens": drafts}) if drafts else ""
    spec = read_spec(SHAPES / shape)
    memory = rank_memory(SHAPES / shape, spec, WorkerSettings(model="", speculative_config=config))
    return Costs(spec, Layout(CARDS[card], tensor=1, data=1, gpus_per_host=1, network=0), memory, drafts)


def estimate_ms(row: Row, fit: Fit = FIT) -> float:
    costs = replace(_costs(row.shape, row.card, row.drafts), fit=fit)
    if row.phase == "decode":
        return 1000 * costs.decode(row.batch, row.tokens).seconds
    chunk = min(row.tokens, CHUNK_TOKENS["cuda"])
    return 1000 * costs.prefill(chunk, row.tokens).seconds * row.tokens / chunk


def error(row: Row, fit: Fit = FIT) -> float:
    """Above 0, the estimate is the slower."""
    return estimate_ms(row, fit) / row.ms - 1


def best_fit(rows: Sequence[Row]) -> Fit:
    """Least squares of the log ratios, by a walk on a grid from today's constants."""
    fitted = [row for row in rows if row.use == "fit"]

    def loss(fit: Fit) -> float:
        return sum(math.log1p(error(row, fit)) ** 2 for row in fitted)

    def around(fit: Fit) -> list[Fit]:
        axes = zip(astuple(fit), astuple(GRID_STEP), strict=True)
        values = ([round(value + n * step, 9) for n in (0, -1, 1)] for value, step in axes)
        return list(itertools.starmap(Fit, itertools.product(*values)))

    best = FIT
    while (better := min(around(best), key=loss)) != best:
        best = better
    return best


def measure(rows: Sequence[Row]) -> list[Row]:
    """Times rows of one shape on this GPU."""
    from benchmarks.model_passes import Bench, captured, milliseconds

    sizes = [(row.batch, row.tokens) for row in rows]
    has_drafts = any(row.drafts for row in rows)
    bench = Bench(SHAPES / rows[0].shape, torch.device("cuda"), sizes, "auto", draft=has_drafts)
    timed = []
    for row in rows:
        if row.phase == "decode":
            ms = milliseconds(captured(bench.decode(row.batch, row.tokens, draft=row.drafts > 0)).run, 15)
        else:
            ms = milliseconds(bench.prefill(row.tokens).run, 5)
        use = "fit" if row.use == "fit" else "check"
        timed.append(replace(row, use=use, timed_at="pass", ms=round(ms, 2)))
    return timed


def report(rows: Sequence[Row], fit: Fit) -> None:
    print(fit)
    for use in dict.fromkeys(row.use for row in rows):
        group = [row for row in rows if row.use == use]
        print(f"\n{use:73} {'measured':>8} {'estimate':>8}")
        for row in group:
            work = f"{row.phase} {row.batch} x {row.tokens}{' with a draft' * row.drafts}"
            times = f"{row.ms:8.2f} {estimate_ms(row, fit):8.2f} ms {error(row, fit):+5.0%}"
            print(f"  {row.shape:27} {row.card:5} {row.timed_at:6} {work:30} {times}")
        errors = [abs(error(row, fit)) for row in group]
        print(f"  Median error {statistics.median(errors):.0%}, largest {max(errors):.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fit", action="store_true", help="fit the constants again, and print them")
    parser.add_argument("--measure", choices=CARDS, metavar="CARD", help="rewrite that card's rows")
    args = parser.parse_args()
    rows = read_rows()
    if args.measure:
        if not torch.cuda.is_available() or args.measure not in (row.card for row in rows):
            parser.error(f"--measure needs a CUDA device, and rows for that card in {MEASURED.name}")
        shapes = [list(group) for _, group in itertools.groupby(rows, lambda row: (row.shape, row.card))]
        rows = []
        for group in shapes:
            rows += measure(group) if group[0].card == args.measure else group
            torch.cuda.empty_cache()
        write_rows(rows)
    report(rows, best_fit(rows) if args.fit else FIT)


if __name__ == "__main__":
    main()
