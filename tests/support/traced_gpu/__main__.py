"""Traces one training step of a published model on rank 0, and prints its counts by phase."""

import argparse
import json
import multiprocessing
import sys

from conf.architectures import ARCHITECTURES
from conf.errors import ConfigError
from tests.support.traced_gpu.child import Untraceable, run_traced
from tests.support.traced_gpu.counts import Counts
from tests.support.traced_gpu.step import trace_step
from tests.support.traced_gpu.workload import Workload

# Each total's heading, and the unit that it is shown in.
_COLUMNS = {
    "kernels": ("kernels", 1),
    "syncs": ("syncs", 1),
    "upload_bytes": ("up MiB", 2**20),
    "download_bytes": ("down MiB", 2**20),
    "collectives": ("collectives", 1),
    "collective_bytes": ("their GiB", 2**30),
    "graph_captures": ("captures", 1),
    "graph_replays": ("replays", 1),
    "peak_bytes": ("peak GiB", 2**30),
}


def _positive(word: str) -> int:
    if int(word) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(word)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m tests.support.traced_gpu", description=__doc__)
    parser.add_argument("model", choices=ARCHITECTURES)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for trainer.main_ppo")
    parser.add_argument("--ranks", type=_positive, default=Workload.ranks)
    parser.add_argument("--groups", type=_positive, default=Workload.groups, help="for each rank, in a mini-batch")
    parser.add_argument("--mini-batches", type=_positive, default=Workload.mini_batches)
    parser.add_argument("--pictures", type=int, default=Workload.pictures, help="in each prompt")
    parser.add_argument("--text-tokens", type=_positive, default=Workload.text_tokens, help="in each prompt")
    parser.add_argument("--layers", type=_positive, help="of the decoder, if not as published")
    parser.add_argument("--blocks", type=_positive, help="of the tower, if not as published")
    parser.add_argument("--no-generation", dest="generates", action="store_false", help="go without an engine")
    parser.add_argument("--json", action="store_true", help="print JSON, with kernels by operator and syncs by line")
    return parser


def _table(phases: dict[str, Counts]) -> str:
    lines = [f"{'phase':14}" + "".join(f"{heading:>12}" for heading, _ in _COLUMNS.values())]
    for name, counts in phases.items():
        totals = counts.totals()
        cells = (f"{totals[key] / unit:12,.{0 if unit == 1 else 2}f}" for key, (_, unit) in _COLUMNS.items())
        lines.append(f"{name:14}" + "".join(cells))
    return "\n".join(lines)


def _modelled(update: Counts) -> str:
    times = ", ".join(f"{kind} {ms / update.micro_batches:.0f}" for kind, ms in update.milliseconds().items())
    return (
        f"The update has {update.micro_batches} micro-batches. Modelled ms for each: {times}. "
        f"Modelled MFU ceiling: {update.mfu_ceiling:.1%}."
    )


def _details(counts: Counts) -> dict[str, object]:
    return {
        **counts.totals(),
        "kernels_by_operator": counts.kernels,
        "syncs_by_line": counts.syncs,
        "modelled_ms": counts.milliseconds(),
        "modelled_ms_by_operator": {name: 1e3 * seconds for (_, name), seconds in counts.seconds.items()},
    }


def main(arguments: list[str]) -> int:
    options = vars(_parser().parse_intermixed_args(arguments))
    as_json = options.pop("json")
    workload = Workload(**{**options, "overrides": tuple(options["overrides"])})
    try:
        planned = workload.planned_peaks()
        phases = run_traced(trace_step, workload, processes=multiprocessing.get_context("fork"))
    except (ConfigError, Untraceable) as error:
        print(f"Refused: {error}", file=sys.stderr)
        return 2
    if as_json:
        detailed = {name: _details(counts) for name, counts in phases.items()}
        detailed["update"]["modelled_mfu_ceiling"] = phases["update"].mfu_ceiling
        print(json.dumps({"phases": detailed, "planned_peak_bytes": planned}, indent=2))
    else:
        print(_table(phases))
        print(_modelled(phases["update"]))
        print("The plan's GiB:", ", ".join(f"{role} {size / 2**30:.2f}" for role, size in planned.items()))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
