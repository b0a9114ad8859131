"""Pretrained models, called with OpenAI's SDK and with curl, against the same models in this process."""

import asyncio
import shutil
from pathlib import Path

import numpy as np
import openai
import pytest
import sklearn.datasets
from support.callers import create_openai_client, run_curl
from support.real_models import CHAT_CELL, CHAT_MODEL, EMBEDDING_MODEL, download_model

pytestmark = pytest.mark.heavy


def test_real_models(grid, nb, tmp_path):
    """One class holds all four, since each replica takes seconds to import transformers."""
    transformers = pytest.importorskip("transformers")
    sentence_transformers = pytest.importorskip("sentence_transformers")
    names = {"embedder": EMBEDDING_MODEL, "classifier": "microsoft/resnet-50", "transcriber": "openai/whisper-tiny"}
    nb.shell.user_ns.update(paths := {key: download_model(name) for key, name in names.items()})
    nb.run(CHAT_CELL)
    served = nb.serve(
        f"real --weights {(chat_path := download_model(CHAT_MODEL))}",
        """
        import wave
        from pathlib import Path
        import numpy as np
        from PIL import Image
        from sentence_transformers import SentenceTransformer
        from transformers import pipeline
        class Models(Chat):
            def __init__(self, weights):
                super().__init__(weights)
                self.embedder = SentenceTransformer(embedder, device="cpu")
                self.classifier = pipeline("image-classification", classifier, device="cpu")
                self.transcriber = pipeline("automatic-speech-recognition", transcriber, device="cpu")
            @cg.serve.embeddings
            def embed(self, texts):
                return self.embedder.encode(texts)
            def classify(self, photo: Image.Image):
                return self.classifier(photo)[0]["label"]
            def transcribe(self, clip: Path):
                with wave.open(str(clip)) as file:
                    samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
                return self.transcriber(samples, generate_kwargs={"language": "en", "num_beams": 1})["text"]
        """,
    )
    messages, texts = [{"role": "user", "content": "What is the capital of France?"}], ["A cat.", "Rates rose."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_path)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_path, dtype="float32")
    ids = model.generate(**prompt, max_new_tokens=8, do_sample=False)[0, prompt.input_ids.shape[1] :]
    expected_text = tokenizer.decode(ids, skip_special_tokens=True)
    expected_vectors = sentence_transformers.SentenceTransformer(paths["embedder"], device="cpu").encode(texts)
    assert "Paris" in expected_text
    request = {"model": "real", "messages": messages, "max_tokens": 8, "stream": True}

    async def call_asynchronously():
        async with create_openai_client(grid.openai_url, served, openai.AsyncOpenAI) as client:
            chunks = [chunk async for chunk in await client.chat.completions.create(**request)]
            return chunks, await client.embeddings.create(model="real", input=texts)

    client = create_openai_client(f"{served.url}/v1", served)
    results = list(client.chat.completions.create(**request)), client.embeddings.create(model="real", input=texts)
    for chunks, embeddings in (results, asyncio.run(call_asynchronously())):
        assert len(chunks) > 5
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected_text
        np.testing.assert_allclose([item.embedding for item in embeddings.data], expected_vectors, atol=1e-6)

    # The commands name example files, as a panel shows them. The clip is speech synthesized with flite.
    shutil.copy(Path(sklearn.datasets.__file__).parent / "images" / "flower.jpg", tmp_path / "photo.jpg")
    shutil.copy(Path(__file__).parents[1] / "data" / "speech.wav", tmp_path / "clip")
    classifier = transformers.pipeline("image-classification", paths["classifier"], device="cpu")
    assert run_curl(served, "classify", directory=tmp_path) == classifier(str(tmp_path / "photo.jpg"))[0]["label"]
    assert run_curl(served, "transcribe", directory=tmp_path).strip() == "The weather is cold today."
