"""BentoML without metrics or an access log, and with adaptive batching for MiniLM. It checks no key."""

import sys

import bentoml
from model import MAX_BATCH_SIZE, MODEL_DIRECTORY, PORT, load_encoder


@bentoml.service(metrics={"enabled": False}, logging={"access": {"enabled": False}})
class Model:
    def __init__(self):
        self.encode = load_encoder() if MODEL_DIRECTORY else None

    if MODEL_DIRECTORY:

        @bentoml.api(batchable=True, max_batch_size=MAX_BATCH_SIZE)
        def predict(self, x: list[str]) -> list[list[float]]:
            return self.encode(x)

    else:

        @bentoml.api
        async def predict(self, x: int) -> int:
            return x


if __name__ == "__main__":
    from bentoml_cli.cli import cli

    cli(["serve", "bentoml_app:Model", "--working-dir", sys.path[0], "--host", "127.0.0.1", "--port", str(PORT)])
