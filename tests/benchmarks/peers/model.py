"""The model that every peer serves. MODEL_DIRECTORY selects MiniLM; without it, the model returns its input."""

import os

AUTHORIZATION, PORT = "Bearer key", int(os.environ["PORT"])
MODEL_DIRECTORY = os.environ.get("MODEL_DIRECTORY")
MAX_BATCH_SIZE, BATCH_WAIT_S = 32, 0.002


def load_encoder():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MODEL_DIRECTORY, device="cpu")
    return lambda texts: model.encode(texts).tolist()
