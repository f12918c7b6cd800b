"""Reads back what the trackers' libraries left in a run folder."""

import json
import struct

from swanlab.proto.swanlab.record.v1.record_pb2 import Record as SwanLabRecord
from swanlab.sdk.internal.core_python.store import DataStoreReader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from wandb.proto.wandb_internal_pb2 import Record as WandbRecord

_BLOCK, _HEADER, _ENDS_A_RECORD = 32768, 7, (1, 4)


def _leveldb_records(data):
    """wandb has no reader in Python. Its file is a LevelDB log after a header of its own."""
    place, record = _HEADER, b""
    while place + _HEADER <= len(data):
        if (left := -place % _BLOCK) and left < _HEADER:
            place += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, place)
        record += data[place + _HEADER : place + _HEADER + length]
        place += _HEADER + length
        if kind in _ENDS_A_RECORD:
            yield record
            record = b""


class _Session:
    """What one process recorded."""

    def __init__(self, file, records):
        self.folder, self.records = file.parent, records

    def all(self, kind):
        return [getattr(record, kind) for record in self.records if record.HasField(kind)]


class WandbSession(_Session):
    def __init__(self, file):
        super().__init__(file, list(map(WandbRecord.FromString, _leveldb_records(file.read_bytes()))))
        self.run = self.all("run")[0]
        self.config = {item.key: json.loads(item.value_json) for item in self.run.config.update}
        self.rows = [
            {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in history.item}
            for history in self.all("history")
        ]

    def table(self, row, name):
        table = json.loads((self.folder / "files" / row[f"{name}.path"]).read_text())
        return [dict(zip(table["columns"], cells, strict=True)) for cells in table["data"]]


class SwanLabSession(_Session):
    def __init__(self, file):
        reader = DataStoreReader()
        reader.open(file)
        super().__init__(file, list(map(SwanLabRecord.FromString, reader)))
        reader.close()
        (self.run,) = self.all("start")

    def curve(self, name):
        return {scalar.step: scalar.value.number for scalar in self.all("scalar") if scalar.key == name}

    def media(self, name, step):
        (record,) = (record for record in self.all("media") if (record.key, record.step) == (name, step))
        return [next(self.folder.glob(f"media/*/{item.filename}")) for item in record.value.items]


def wandb_sessions(folder):
    files = sorted(folder.glob("trackers/wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime)
    return list(map(WandbSession, files))


def swanlab_sessions(folder):
    return list(map(SwanLabSession, sorted(folder.glob("trackers/swanlab/run-*/*.swanlab"))))


def tensorboard_series(folder):
    """Each tag's steps and values, as TensorBoard's own reader shows the folder's one run."""
    (run,) = folder.glob("trackers/tensorboard/*")
    events = EventAccumulator(str(run), size_guidance={"tensors": 0}, tensor_size_guidance={})
    events.Reload()
    return {
        tag: [(event.step, make_ndarray(event.tensor_proto).tolist()) for event in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
    }
