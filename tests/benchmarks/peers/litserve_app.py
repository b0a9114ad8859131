"""LitServe with its ZeroMQ queue, and batching for MiniLM."""

import os

os.environ["LIT_SERVER_API_KEY"] = "key"

import litserve
from model import BATCH_WAIT_S, MAX_BATCH_SIZE, MODEL_DIRECTORY, PORT, load_encoder


class Model(litserve.LitAPI):
    def setup(self, device):
        self.encode = load_encoder() if MODEL_DIRECTORY else lambda x: x

    def decode_request(self, request):
        return request["x"]

    def predict(self, x):
        return self.encode(x)


if __name__ == "__main__":
    api = Model(max_batch_size=MAX_BATCH_SIZE, batch_timeout=BATCH_WAIT_S) if MODEL_DIRECTORY else Model()
    server = litserve.LitServer(api, accelerator="cpu", fast_queue=True)
    server.run("127.0.0.1", PORT, log_level="warning", generate_client_file=False)
