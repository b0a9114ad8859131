"""Closed-loop load on loopback from `wrk`."""

import json
import re
import subprocess
import tempfile

SENTENCE = "A sentence of ordinary length, such as a search engine would embed."
MAX_P99_S = 0.25
SECONDS_BY_UNIT = {"us": 1e-6, "ms": 1e-3, "s": 1}


def run_wrk(url, authorization, argument, connection_count):
    """Return the requests a second and the 99th percentile of the latency."""
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(f'wrk.method = "POST"; wrk.body = [==[{json.dumps({"x": argument})}]==]')
        script.flush()
        command = ["wrk", "-t1", f"-c{connection_count}", "-d3s", "--latency", "--timeout", "10s", "-s", script.name]
        for header in (f"Authorization: {authorization}", "X-API-Key: key", "Content-Type: application/json"):
            command += ["-H", header]
        report = subprocess.check_output([*command, url], text=True)
    assert "Non-2xx" not in report and "Socket errors" not in report, report
    p99, unit = re.search(r"99% +([\d.]+)(\w+)", report).groups()
    return float(re.search(r"Requests/sec: +(\S+)", report)[1]), float(p99) * SECONDS_BY_UNIT[unit]


def measure_trivial_rate(url, authorization):
    return "trivial: requests a second, 32 connections", [run_wrk(url, authorization, 1, 32)[0] for _ in range(2)]


def measure_batched_rate(url, authorization, argument=SENTENCE):
    """The best rate over several numbers of connections. The first load is a warm-up."""
    results = [run_wrk(url, authorization, argument, count) for count in (16, 2, 8, 16, 32, 64)][1:]
    best_rate = max((rate for rate, p99_s in results if p99_s <= MAX_P99_S), default=0)
    return f"MiniLM, batched: requests a second with the 99th percentile under {MAX_P99_S * 1000:g} ms", [best_rate]
