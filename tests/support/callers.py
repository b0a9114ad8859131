"""Calls a served model as other programs do."""

import json
import os
import subprocess

import openai

from cortexgrid_nb.calling.curl import KEY_VARIABLE, create_curl_command


def create_openai_client(base_url, served, client_type=openai.OpenAI):
    return client_type(base_url=base_url, api_key=served.headers["Authorization"].split()[1])


def run_curl(served, method, arguments=None, directory=None):
    endpoint = next(endpoint for endpoint in served.list_endpoints() if endpoint.name == method)
    command, key = create_curl_command(served.url, endpoint, arguments), served.headers["Authorization"].split()[1]
    assert key not in command
    environment = {"PATH": os.environ["PATH"], KEY_VARIABLE: key}
    process = subprocess.run(command, shell=True, env=environment, cwd=directory, capture_output=True, check=True)
    return json.loads(process.stdout)
