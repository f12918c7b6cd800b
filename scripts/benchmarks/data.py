"""Times the preflight data check on a JSON Lines file with image paths, from reading the file to the kept rows."""

import json
import os
import resource
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from trainer.cli.compose import compose_runs
from trainer.plan.check import check_job
from workers.object_ref import LocalRef

IMAGES = 2000
SAMPLED = 200
QUESTION = "<image>In the figure, AB = {row} and CD = 30, and the segments that look tangent are tangent. Find x."


def write_rows(folder: Path, rows: int) -> Path:
    """Writes rows that each have their own text and image path. The paths link to `IMAGES` files of different sizes."""
    sizes = np.random.default_rng(0).integers(100, 900, (IMAGES, 2)).tolist()
    with (folder / "rows.jsonl").open("w") as file:
        for row in range(rows):
            batch, number = divmod(row, IMAGES)
            name = f"{batch}/{number}.{'png' if number % 2 else 'jpg'}"
            (folder / name).parent.mkdir(exist_ok=True)
            if batch == 0:
                Image.new("L", sizes[number]).save(folder / name)
            else:
                os.link(folder / "0" / Path(name).name, folder / name)
            print(json.dumps({"problem": QUESTION.format(row=row), "images": [name], "answer": row}), file=file)
    return folder / "rows.jsonl"


def main(folder: Path, rows: int) -> None:
    settings = ["model=tiny_qwen3vl", "device=cpu", f"data.train_files={write_rows(folder, rows)}"]
    settings += ["data.max_pixels=1000000", "data.max_prompt_length=512", "data.filter_overlong_prompts=true"]
    (config,) = compose_runs([*settings, "data.train_batch_size=1"])
    seconds = []
    for _ in ("first", "cached"):
        start = time.perf_counter()
        job = check_job(config)
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    kept = job.train_rows
    for row in (kept[position] for position in np.linspace(0, len(kept) - 1, SAMPLED, dtype=int)):
        if job.encoder.lengths([job.encoder.length_inputs(row)]) != [len(job.encoder.encode(row, LocalRef))]:
            sys.exit(f"{row.where}: the length from its header is not the processor's.")
    print(
        f"{rows:,} rows: {seconds[0]:.1f} s, or {seconds[1]:.1f} s when cached; peak {peak:.2f} GiB; "
        f"{kept.dropped['overlong']:,} dropped; {SAMPLED} lengths equal the processor's"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
