"""Hugging Face models with no class, on a real grid, against the same models in this process."""

import asyncio
import io
from pathlib import Path

import numpy as np
import openai
import pytest
import requests
from support import Notebook, map_in_threads
from support.callers import create_openai_client
from support.real_models import CHAT_MODEL, EMBEDDING_MODEL, download_model

import cortexgrid_nb as cg
from cortexgrid_nb.cli.main import run_command

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

QUESTION = "What is the capital of France?"
TEXTS = ["Paris is the capital of France.", "Rates rose.", "A cat sat on the mat, and would not move all day."]
SPEECH = Path(__file__).parents[1] / "data" / "speech.wav"


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def grid(shared_home, transformers):
    """Unlike the usual fixture, it keeps its models from one test to the next."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CORTEXGRID_HOME", str(shared_home.path))
        yield (grid := cg.connect(simulate="12,24,2x24"))
        for model in grid.controller.get_view().models.values():
            grid.deployment(str(model.ref)).undeploy()


@pytest.fixture(scope="module")
def chat_model(grid, tmp_path_factory):
    download_model(CHAT_MODEL)
    with Notebook(tmp_path_factory.mktemp("notebook")) as notebook:
        notebook.run(f"%cortexgrid_serve chat/small --weights hf://{CHAT_MODEL} --as served")
        return notebook["served"]


@pytest.fixture
def connection(grid, chat_model, monkeypatch):
    """The keywords that point a client at the grid. No client may export traces."""
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    return {"base_url": grid.openai_url, "api_key": chat_model.headers["Authorization"].split()[1]}


def create_messages(text):
    return [{"role": "user", "content": text}]


def generate_locally(model, tokenizer, text, max_tokens):
    prompt = tokenizer.apply_chat_template(create_messages(text), add_generation_prompt=True, return_tensors="pt")
    token_ids = model.generate(**prompt, max_new_tokens=max_tokens, do_sample=False)
    return tokenizer.decode(token_ids[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)


def test_concurrent_greedy_outputs_equal_local_ones(connection, transformers):
    path, client = download_model(CHAT_MODEL), openai.OpenAI(**connection)
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    texts = [QUESTION, "Count to ten.", "Say it in short: " + " ".join(TEXTS * 4), "Write a poem."]

    def complete_chat(text):
        completion = client.chat.completions.create(model="chat/small", messages=create_messages(text), max_tokens=10)
        return completion.choices[0].message.content

    assert map_in_threads(complete_chat, texts) == [generate_locally(model, tokenizer, text, 10) for text in texts]


def test_language_model_reserves_a_gpu_by_default(chat_model):
    release = chat_model.get_view().release
    assert (release.auto_vram, release.requirements.vram_gb) == (True, 2.25)


def test_completions_continue_the_prompt(connection):
    client = openai.OpenAI(**connection)
    assert client.completions.create(model="chat/small", prompt="1, 2, 3,", max_tokens=2).choices[0].text == " 4"


def test_prompt_that_is_too_long_is_a_400(connection):
    with pytest.raises(openai.BadRequestError, match="8192 tokens") as refusal:
        openai.OpenAI(**connection).responses.create(model="chat/small", input="word " * 9000, stream=True)
    assert refusal.value.code == "context_length_exceeded"


def test_paused_model_resumes(chat_model):
    chat_model.pause()
    assert "Paris" in chat_model.client.generate(QUESTION, max_tokens=8)


def test_langchain_completes_a_call(connection):
    from langchain_openai import ChatOpenAI

    assert "Paris" in ChatOpenAI(model="chat/small", max_tokens=8, **connection).invoke(QUESTION).content


def test_pydantic_ai_completes_a_call(connection):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    agent = Agent(OpenAIResponsesModel("chat/small", provider=OpenAIProvider(**connection)))
    assert "Paris" in asyncio.run(agent.run(QUESTION, model_settings={"max_tokens": 20})).output


def test_agents_sdk_completes_a_streamed_call(connection):
    import agents

    agents.set_tracing_disabled(True)

    async def run_agent():
        model = agents.OpenAIResponsesModel("chat/small", openai.AsyncOpenAI(**connection))
        result = agents.Runner.run_streamed(agents.Agent(name="geographer", model=model), QUESTION)
        async for _ in result.stream_events():
            pass
        return result.final_output

    assert "Paris" in asyncio.run(run_agent())


def test_embeddings_of_an_object_equal_local_ones(grid):
    from sentence_transformers import SentenceTransformer

    served = grid.deploy(model := SentenceTransformer(download_model(EMBEDDING_MODEL)), "embed/minilm")
    data = create_openai_client(grid.openai_url, served).embeddings.create(model="embed/minilm", input=TEXTS).data
    np.testing.assert_allclose([item.embedding for item in data], model.encode(TEXTS), atol=1e-6)


def test_scores_equal_local_ones(grid):
    from sentence_transformers import CrossEncoder

    path = download_model("cross-encoder/ms-marco-MiniLM-L6-v2")
    assert run_command(["deploy", path, "rank/minilm"], "cortexgrid-nb") == 0
    body, headers = (
        {"model": "rank/minilm", "query": QUESTION, "documents": TEXTS},
        grid.deployment("rank/minilm").headers,
    )
    results = requests.post(f"{grid.openai_url}/rerank", json=body, headers=headers).json()["results"]
    expected_scores = CrossEncoder(path).predict([(QUESTION, text) for text in TEXTS]).tolist()
    assert {r["index"]: r["relevance_score"] for r in results} == pytest.approx(
        dict(enumerate(expected_scores)), abs=1e-4
    )


@pytest.fixture(scope="module")
def transcriber(grid):
    return grid.deploy(download_model("openai/whisper-tiny"), "speech/whisper")


@pytest.mark.parametrize(("audio_format", "rate_factor"), [("WAV", 1), ("FLAC", 1), ("MP3", 3)])
def test_transcript_equals_the_local_one(grid, transcriber, transformers, audio_format, rate_factor):
    import soundfile

    samples, rate = soundfile.read(SPEECH, dtype="float32")
    soundfile.write(clip := io.BytesIO(), samples.repeat(rate_factor), rate * rate_factor, format=audio_format)
    client = create_openai_client(grid.openai_url, transcriber)
    text = client.audio.transcriptions.create(model="speech/whisper", file=clip.getvalue(), language="en").text
    pipeline = transformers.pipeline("automatic-speech-recognition", download_model("openai/whisper-tiny"))
    assert text == pipeline(samples, generate_kwargs={"language": "en"})["text"] == " The weather is cold today."


def test_pipeline_object_keeps_its_keywords(grid, transformers):
    path = download_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    pipeline = transformers.pipeline("text-classification", path, top_k=2)
    results = grid.deploy(pipeline, "text/sentiment").client.predict.map(TEXTS)
    for result, expected_result in zip(results, pipeline(TEXTS), strict=True):
        assert result == [entry | {"score": pytest.approx(entry["score"], abs=1e-5)} for entry in expected_result]


SMALL_MODEL_CELL = """
    import peft, transformers
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_path)
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.5, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("base")
    tokenizer.save_pretrained("base")
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=256))
"""
ENGINE_CELL = """
    import os
    class Tuned:
        def __init__(self):
            self.engine = cg.ChatEngine(model, tokenizer)
        @cg.serve.chat
        def chat(self, messages, **options):
            return self.engine.chat(messages, max_tokens=TOKEN_COUNT)
        def get_process_id(self):
            return os.getpid()
"""


@pytest.fixture
def tuned_model(nb):
    nb.shell.user_ns["tokenizer_path"] = download_model(CHAT_MODEL)
    nb.run(SMALL_MODEL_CELL)
    return nb["model"]


def test_adapter_is_served_with_its_base(grid, nb, tuned_model):
    tuned_model.save_pretrained("adapter")
    text = grid.deploy("adapter", "chat/adapter").client.generate(QUESTION, max_tokens=6)
    assert text == generate_locally(tuned_model, nb["tokenizer"], QUESTION, 6)
    with tuned_model.disable_adapter():
        assert text != generate_locally(tuned_model, nb["tokenizer"], QUESTION, 6)


def test_edit_around_an_engine_stays_in_place(grid, nb, tuned_model):
    # Generating changes the pickled state of a model, so it precedes the first deploy.
    expected_texts = {count: generate_locally(tuned_model, nb["tokenizer"], QUESTION, count) for count in (3, 6)}
    process_ids = set()
    for token_count, expected_text in expected_texts.items():
        served = nb.serve("chat/tuned", ENGINE_CELL.replace("TOKEN_COUNT", str(token_count)))
        text = "".join(part.get("content", "") for part in served.client.chat(create_messages(QUESTION)))
        assert text == expected_text
        process_ids.add(served.client.get_process_id())
    assert len(process_ids) == 1
