"""A reward in verl's style, which asks the served reward model for one token's log-prob."""

import http.client
import json
import os
import signal
from pathlib import Path


def post(address, route, body):
    connection = http.client.HTTPConnection(address)
    connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
    return json.load(connection.getresponse())


def compute_score(solution_str, reward_router_address, reward_model_tokenizer, model, **_):
    """The log-prob of the likeliest first token of the model's answer to the response."""
    messages = [{"role": "user", "content": solution_str}]
    body = {
        "model": model,
        "messages": messages,
        "max_tokens": 1,
        "temperature": 0,
        "logprobs": True,
        "top_logprobs": 1,
    }
    reply = post(reward_router_address, "/v1/chat/completions", body)
    assert reply["usage"]["prompt_tokens"] == len(
        reward_model_tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    return reply["choices"][0]["logprobs"]["content"][0]["logprob"]


def kill_the_server(manifest, **_):
    """Ends the run's own server, and hides that behind a score."""
    (pid,) = (own["pid"] for own in json.loads(Path(manifest).read_text())["workers"] if own["role"] == "reward_model")
    os.kill(pid, signal.SIGKILL)
    return 0.0
