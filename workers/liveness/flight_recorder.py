"""Reads a process's last collective from the flight recorder that PyTorch keeps for Gloo and NCCL."""

import json
import sys

NONE, OPEN = "none on record", "not finished"


def last_collective(before_ns: int) -> str:
    """Describes the first unfinished collective that began before `before_ns`, or the last one if all finished.

    Later collectives are ignored, because a frozen process runs on once it is woken to answer.
    """
    recorder = sys.modules.get("torch._C._distributed_c10d")
    dumps = [getattr(recorder, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json")]
    entries = [entry for dump in dumps if dump for entry in json.loads(dump()).get("entries", [])]
    entries = [entry for entry in entries if entry["time_created_ns"] < before_ns]
    if not entries:
        return NONE
    # A device's queue may hold many unfinished collectives, and the first one holds up the rest.
    entries.sort(key=lambda entry: entry["time_created_ns"])
    last = next((entry for entry in entries if not entry["retired"]), entries[-1])
    number = last["p2p_seq_id"] if last["is_p2p"] else last["collective_seq_id"]
    group = last["process_group"][1] or "unnamed"
    state = "finished" if last["retired"] else OPEN
    return f"{last['profiling_name']} number {number} of group {group}, sizes {last['input_sizes'][:4]}, {state}"
