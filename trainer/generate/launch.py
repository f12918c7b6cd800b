"""One generation from start to end: check the job, answer the rows that are left, and write the output."""

import datetime
import math
import time
from pathlib import Path

from conf.errors import RunFailure
from conf.schema import Config
from trainer.generate.answering import Answerer
from trainer.generate.check import check_generation
from trainer.generate.identity import filter_settings, response_settings
from trainer.generate.records import OutputRecords
from trainer.generate.roles import GenerationRoles
from trainer.generate.summary import summarize, summary_lines
from trainer.generate.tables import write_json_lines, write_parquet
from trainer.generate.weights import find_weights
from trainer.generate.work_folder import WorkFolder
from trainer.job import Job
from trainer.outputs.progress import progress_bar
from trainer.plan.check import fit_job_to_cluster
from trainer.watchdog.monitor import Watchdog
from trainer.watchdog.phases import SHUT_DOWN
from trainer.watchdog.signals import StopRequests
from workers.cluster.executors import open_executor
from workers.cluster.loopback import prepare_environment
from workers.liveness.leftovers import recording_run
from workers.weight_source import SavedActor


def launch(config: Config, typed: set[str]) -> None:
    """Runs a config that `for_generation` has made. `typed` has the keys that the command line sets."""
    assert config.data.output_path
    if config.trainer.executor == "ray":
        prepare_environment(config.ray_kwargs.ray_init.address)
    with WorkFolder(Path(config.data.output_path)) as folder, recording_run(folder.path), StopRequests():
        with Watchdog(config.trainer):
            config, weights = find_weights(config, typed)
            job = check_generation(config)
            records, column = OutputRecords(job, folder.output), config.generate.responses_key
            saved, fingerprint = (None, None) if column else (weights.check(job), weights.fingerprint(job))
        folder.open(response_settings(job, fingerprint), filter_settings(job))
        files = ", ".join(dict.fromkeys(selection.source.label for selection in job.val_rows.selections))
        source = f"the column {column}" if column else weights.label
        n = job.config.actor_rollout_ref.rollout.n
        print(f"{len(job.val_rows)} rows of {files}, with {n} responses each from {source}", flush=True)
        if folder.rows_done < len(job.val_rows):
            _answer(job, saved, folder)
        _finish(job, records, folder)


def _answer(job: Job, saved: SavedActor | None, folder: WorkFolder) -> None:
    trainer, first, total = job.config.trainer, folder.rows_done, len(job.val_rows)
    if first:
        print(f"Resuming after row {first}, from {folder.path}")
    with (
        Watchdog(trainer, folder.path) as watchdog,
        open_executor(trainer.executor, job.config.ray_kwargs.ray_init) as executor,
    ):
        job = fit_job_to_cluster(job, executor)
        with watchdog.monitor(executor) as monitored:
            roles = GenerationRoles(job, monitored, saved)
            roles.start()
            watchdog.enter(None)
            start = time.monotonic()
            with progress_bar("Generating", total, "row", first) as bar:
                batches = Answerer(job, roles).batches(first, lambda done: bar.update(math.floor(done) - bar.n))
                for positions, answers in batches:
                    folder.add(positions, answers)
                    left_s = (time.monotonic() - start) * (total - positions.stop) / (positions.stop - first)
                    with bar.external_write_mode():
                        left = datetime.timedelta(seconds=round(left_s))
                        print(f"{positions.stop} of {total} rows are saved; {left} left", flush=True)
            watchdog.enter(SHUT_DOWN)
            roles.close()


def _finish(job: Job, records: OutputRecords, folder: WorkFolder) -> None:
    """Prints the metrics, and writes the output unless that has been done."""
    metrics = summarize(folder, job.config.generate)
    print(*summary_lines(metrics), sep="\n", flush=True)
    folder.save_metrics(metrics)
    if not metrics["generate/written"]:
        raise RunFailure(
            f"No row is left, so {folder.output} was not written. The responses are kept: run the command again with "
            "a wider generate.min_pass_rate, max_pass_rate or min_score."
        )
    if not folder.has_output:
        if records.is_text:
            write_json_lines(folder.unfinished, records.of(folder.answers()))
        else:
            write_parquet(folder.unfinished, lambda: records.of(folder.answers()), records.shards, records.new_columns)
        folder.publish(filter_settings(job))
    print(f"{metrics['generate/written']} rows are in {folder.output}, and the metrics in {folder.metrics}")
