"""Times the judge on 512 different responses, against a server on loopback that takes 0.5 s a call."""

import json
import multiprocessing
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import cast

import numpy as np
from tokenizers import Tokenizer

from conf.reward_schema import RewardConfig
from trainer.data.images import decode_image
from workers.cluster.worker_process import WorkerProcess
from workers.reward.messages import RewardRequest, RowContext, RunSettings
from workers.reward.worker import RewardWorker

GROUPS, GROUP_SIZE, CALL_S, ROUNDS = 64, 8, 0.5, 3


class SlowJudge(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(CALL_S)
        body = json.dumps({"choices": [{"message": {"content": "Yes."}}]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        """Prints nothing."""


class Server(ThreadingHTTPServer):
    request_queue_size = 256


def made_up_groups(round_number: int) -> list[list[RewardRequest]]:
    """Returns responses that differ from each other and from those of other rounds, so that none is cached."""
    groups = []
    for row in range(GROUPS):
        question = f"Question {row} of round {round_number}"
        problem = RowContext("here", "benchmark", "7", {}, {}, {}, [("user", question)], question, [], step=1)
        texts = (f"\\boxed{{{number}}}" for number in range(GROUP_SIZE))
        groups.append([RewardRequest(problem, text, text, text, np.zeros(1, np.int32), False) for text in texts])
    return groups


def main() -> None:
    server = Server(("127.0.0.1", 0), SlowJudge)
    multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True).start()
    keywords = {"base_url": f"http://127.0.0.1:{server.server_port}/v1", "model": "slow"}
    config = RewardConfig(functions=["judge"], kwargs={"judge": keywords})
    settings = RunSettings(512, GROUP_SIZE, ROUNDS, frozenset(), decode_image)
    worker = RewardWorker(cast(WorkerProcess, None), config, settings, cast(Tokenizer, None))
    try:
        for number in range(ROUNDS):
            groups, start = made_up_groups(number), time.perf_counter()
            results = [result for group in worker.score(groups) for (result,) in group]
            seconds = time.perf_counter() - start
            judged = sum(result.value == 1 and not result.events["cached"] for result in results)
            print(f"One reward worker judged {judged} of {len(results)} responses in {seconds:.1f} s.")
    finally:
        worker.close()


if __name__ == "__main__":
    main()
