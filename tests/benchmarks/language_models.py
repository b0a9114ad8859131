"""Times Hugging Face models on a local grid beside `transformers serve` and local calls, in float32 on the CPU.

    python tests/benchmarks/language_models.py [--short] [--model ORG/NAME]

It needs the extras `test`, `torch` and `benchmark`, and prints a Markdown table.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", AWS_EC2_METADATA_DISABLED="true", HF_HUB_DISABLE_TELEMETRY="1")

import requests
from support.real_models import CHAT_MODEL, EMBEDDING_MODEL, download_model
from support.servers import Server

import cortexgrid_nb as cg
from cortexgrid_nb.local import control
from cortexgrid_nb.local.home import Home
from cortexgrid_nb.runtime.ports import find_free_port

RERANKING_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTENCE = "The survey vessel left the harbour before dawn, and the crew recorded the depth at every buoy. "
LOADS = (("1 caller", 1, 0, 48), ("16 callers", 16, 0, 48), ("8 callers with long prompts", 8, 20, 24))
"""A description, the callers, the sentences in a prompt, and the tokens to generate."""
ALTERNATION = "ms for a call that alternates between two models; for the peer, that loads one"
prompt_numbers = itertools.count(100)


def stream_chat(side, sentence_count, max_tokens):
    """Return the seconds to the first token, and the number of tokens. No two prompts share more than a template."""
    url, headers, model = side
    text = f"Story {next(prompt_numbers)}. {SENTENCE * sentence_count}Write a very long story about the sea."
    body = {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}
    body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    started_at, first_token_s, token_count = time.perf_counter(), None, 0
    with requests.post(f"{url}/chat/completions", json=body, headers=headers, stream=True, timeout=240) as response:
        assert response.ok, response.text
        for line in response.iter_lines(chunk_size=None):
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                if first_token_s is None and any(choice["delta"].get("content") for choice in event["choices"]):
                    first_token_s = time.perf_counter() - started_at
                token_count = (event.get("usage") or {}).get("completion_tokens", token_count)
    assert token_count, "the stream reported no usage"
    return first_token_s or time.perf_counter() - started_at, token_count


def measure_seconds(function, *arguments):
    started_at = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started_at


def measure_load(side, caller_count, sentence_count, max_tokens):
    """Return the tokens a second, and the median milliseconds to the first token."""
    started_at = time.perf_counter()
    with ThreadPoolExecutor(caller_count) as pool:
        results = list(pool.map(lambda _: stream_chat(side, sentence_count, max_tokens), range(caller_count)))
    first_token_times, token_counts = zip(*results, strict=True)
    return sum(token_counts) / (time.perf_counter() - started_at), statistics.median(first_token_times) * 1000


def order_sides(sides, round_count):
    """A machine's speed drifts, so the order reverses in each round."""
    for index in range(round_count):
        yield from reversed(sides.items()) if index % 2 else sides.items()


def deploy_model(grid, path, name, **options):
    served = grid.deploy(path, name, watch=lambda rollout: None, **options)
    return served, (f"{served.url}/v1", served.headers, name)


def measure_chat(grid, directory, path, round_count):
    port = find_free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", "--continuous-batching", "--dtype", "float32"]
    command += ["--device", "cpu", "--cb-num-blocks", 64, "--host", "127.0.0.1", "--port", port]  # our cache's size
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    first, ours = deploy_model(grid, path, "chat/first", vram_gb=20)
    sides = {"ours": ours, "peer": (f"http://127.0.0.1:{port}/v1", {}, path)}
    with Server(command, directory / "peer", f"http://127.0.0.1:{port}/health", environment) as peer:
        peer.wait()
        yield ALTERNATION, "peer", measure_seconds(stream_chat, sides["peer"], 0, 1) * 1000
        for side in sides.values():
            measure_load(side, 2, 0, 4)
        for description, *load in LOADS:
            for name, side in order_sides(sides, round_count):
                rate, first_token_ms = measure_load(side, *load)
                yield f"tokens a second, {description}", name, rate
                yield f"ms to the first token, {description}", name, first_token_ms
    grid.configure(idle_after_s=0)
    second, other = deploy_model(grid, path, "chat/second", vram_gb=20)
    for index in range(2 + 4 * round_count):
        elapsed_s = measure_seconds(stream_chat, (other, ours)[index % 2], 0, 1)
        if index >= 2:
            yield ALTERNATION, "ours", elapsed_s * 1000
    for served in (first, second):
        served.undeploy()


def measure_sentence_models(grid, round_count):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    words = (SENTENCE * 3).split()
    texts = [f"{index} {' '.join(words[: 8 + index * 7 % 40])}" for index in range(384)]
    embedder, reranker = download_model(EMBEDDING_MODEL), download_model(RERANKING_MODEL)
    local_embedder, local_reranker = SentenceTransformer(embedder, device="cpu"), CrossEncoder(reranker, device="cpu")
    pairs = [("depth", text) for text in texts]
    for route, path, body, call_locally in (
        ("embeddings", embedder, {"input": texts, "encoding_format": "base64"}, lambda: local_embedder.encode(texts)),
        ("rerank", reranker, {"query": "depth", "documents": texts}, lambda: local_reranker.predict(pairs)),
    ):
        served, (url, headers, _) = deploy_model(grid, path, route)

        def call_grid(url=f"{url}/{route}", headers=headers, body=body):
            response = requests.post(url, json=body, headers=headers, timeout=240)
            response.raise_for_status()
            return response.json()

        sides = {"ours": call_grid, "peer": call_locally}
        for call in sides.values():
            call()
        for name, call in order_sides(sides, round_count):
            yield f"texts a second, {route}; the peer is one local call", name, len(texts) / measure_seconds(call)
        served.undeploy()


def print_table(rows):
    def format_values(values):
        low, middle, high = (float(f"{x:.3g}") for x in (min(values), statistics.median(values), max(values)))
        return f"{middle:,g} ({low:,g} to {high:,g})" if len(values) > 1 else f"{middle:,g}"

    print("\n| | the local grid | `transformers serve` | times as fast |\n|---|---|---|---|")
    for description, row in rows.items():
        if row["ours"] and row["peer"]:
            ratio = statistics.median(row["ours"]) / statistics.median(row["peer"])
            speedup = 1 / ratio if description.startswith("ms") else ratio
            print(f"| {description} | {format_values(row['ours'])} | {format_values(row['peer'])} | {speedup:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--short", action="store_true", help="one round in place of three")
    parser.add_argument("--model", default=CHAT_MODEL, help="the chat model on the Hugging Face hub")
    options = parser.parse_args()
    round_count, rows = 1 if options.short else 3, defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as cleanup:
        os.environ |= {"CORTEXGRID_HOME": f"{name}/home", "CUDA_VISIBLE_DEVICES": ""}
        cleanup.callback(print_table, rows)
        cleanup.callback(control.stop_grid, Home(Path(name, "home")))
        grid = cg.connect(simulate=[24])
        chat_figures = measure_chat(grid, Path(name), download_model(options.model), round_count)
        for description, side, value in itertools.chain(chat_figures, measure_sentence_models(grid, round_count)):
            rows[description][side].append(value)


if __name__ == "__main__":
    main()
