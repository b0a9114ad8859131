"""`cg.ChatEngine` in this process, against `generate`. The models are small and random, with a real tokenizer."""

import asyncio
import contextlib
import json
import pickle

import psutil
import pytest
from starlette.exceptions import HTTPException
from support import wait_until
from support.real_models import CHAT_MODEL, download_model

import cortexgrid_nb as cg

pytestmark = pytest.mark.heavy

SIZES = {"vocab_size": 49152, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.5, "eos_token_id": 2}
ATTENTION_SIZES = SIZES | {"num_attention_heads": 4, "max_position_embeddings": 2048, "bos_token_id": 1}
GROUPED_SIZES = ATTENTION_SIZES | {"num_key_value_heads": 2, "intermediate_size": 64, "head_dim": 8}
ARCHITECTURES = {
    "qwen3": GROUPED_SIZES,
    "gpt2": ATTENTION_SIZES,
    "mistral": GROUPED_SIZES | {"sliding_window": 64},
    "mamba": SIZES,  # no continuous batching
}
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function.arguments.city }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\\n' }}"
)
TOOLS = [{"type": "function", "function": {"name": "get_weather"}}]
TOOL_CALL = '<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call>'


@pytest.fixture(scope="module")
def tokenizer():
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(download_model(CHAT_MODEL))


@pytest.fixture(scope="module")
def engine(tokenizer):
    with contextlib.closing(cg.ChatEngine(create_model("qwen3"), tokenizer, max_cache_tokens=1024)) as engine:
        yield engine


def create_model(model_type):
    import transformers

    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **ARCHITECTURES[model_type])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def create_messages(text):
    return [{"role": "user", "content": text}]


async def collect_parts(engine, text, **options):
    parts = [part async for part in engine.chat(create_messages(text) if isinstance(text, str) else text, **options)]
    response = {key: "".join(part.get(key, "") for part in parts) for key in ("content", "reasoning_content")}
    response |= {key: [item for part in parts for item in part.get(key, ())] for key in ("logprobs", "tool_calls")}
    return parts[-1] | response


def chat_concurrently(engine, requests):
    async def gather_responses():
        return await asyncio.gather(*(collect_parts(engine, text, **options) for text, options in requests))

    return asyncio.run(gather_responses())


def chat(engine, text="Hello", **options):
    return chat_concurrently(engine, [(text, {"max_tokens": 8} | options)])[0]


def encode_prompt(tokenizer, text):
    return tokenizer.apply_chat_template(create_messages(text), add_generation_prompt=True, return_tensors="pt")


def generate_locally(model, tokenizer, text, max_tokens=8, **options):
    prompt = encode_prompt(tokenizer, text)
    token_ids = model.generate(**prompt, max_new_tokens=max_tokens, do_sample=False, **options)
    return tokenizer.decode(token_ids[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)


def list_running_requests(engine):
    scheduler = engine._backend._manager.batch_processor.scheduler
    return [*scheduler.active_requests, *scheduler.waiting_requests]


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_concurrent_greedy_outputs_equal_generate(tokenizer, model_type):
    model, texts = create_model(model_type), [f"{count} " + "The sea is wide. " * count for count in (0, 3, 20, 130)]
    with contextlib.closing(cg.ChatEngine(model, tokenizer)) as engine:
        responses = chat_concurrently(engine, [(text, {"max_tokens": 8}) for text in texts])
        assert type(engine._backend).__name__ == ("SerialBackend" if model_type == "mamba" else "ContinuousBackend")
        assert [r["content"] for r in responses] == [generate_locally(model, tokenizer, text) for text in texts]


def test_encoder_decoder_output_equals_generate(tokenizer):
    import transformers

    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 500}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=49152, **sizes)).eval()
    token_ids = model.generate(**tokenizer("Hello", return_tensors="pt"), max_new_tokens=8)[0, 1:]
    with contextlib.closing(cg.ChatEngine(model, tokenizer)) as engine:
        assert chat(engine, prompt="Hello")["content"] == tokenizer.decode(token_ids) != ""


def test_repetition_penalty_equals_generate(engine):
    expected_text = generate_locally(engine.model, engine.tokenizer, "Hello", repetition_penalty=0.3)
    assert chat(engine, repetition_penalty=0.3)["content"] == expected_text != chat(engine)["content"]


def test_seed_fixes_the_result_whatever_else_runs(engine):
    options = {"max_tokens": 8, "temperature": 1.5, "top_p": 0.9}
    responses = chat_concurrently(engine, [("Hello", options | {"seed": seed}) for seed in (1, 2, 3)])
    assert responses[0]["content"] != responses[1]["content"] == chat(engine, seed=2, **options)["content"]


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_narrowest_sampling_is_greedy(engine, options):
    assert chat(engine, temperature=2, **options)["content"] == chat(engine)["content"]


def test_logprobs_equal_the_forward_pass(engine):
    logits = engine.model(**encode_prompt(engine.tokenizer, "Hello")).logits[0, -1]
    entry = chat(engine, logprobs=True, top_logprobs=3)["logprobs"][0]
    logprobs = [entry["logprob"], *(alternative["logprob"] for alternative in entry["top_logprobs"][1:])]
    assert logprobs == pytest.approx(logits.log_softmax(-1).topk(3).values.tolist(), abs=1e-3)


def test_stop_ends_the_text_with_true_usage(engine):
    tokens = [entry["token"] for entry in chat(engine, logprobs=True)["logprobs"]]
    response = chat(engine, stop=tokens[2] + tokens[3])
    prompt_token_count = encode_prompt(engine.tokenizer, "Hello").input_ids.shape[1]
    assert (response["content"], response["finish_reason"]) == ("".join(tokens[:2]), "stop")
    assert response["usage"] == {"prompt_tokens": prompt_token_count, "completion_tokens": 4}


@pytest.mark.parametrize(
    ("text", "options", "param"),
    [
        ("word " * 2000, {}, "messages"),
        ("Hello", {"temperature": -1}, "temperature"),
        ("Hello", {"response_format": {"type": "json_object"}}, "response_format"),
        ("Hello", {"tools": TOOLS}, "tools"),
        ("Hello", {"chat_template_kwargs": {"chat_template": "other"}}, "chat_template_kwargs"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_request_that_cannot_be_honoured_is_a_400(engine, text, options, param):
    with pytest.raises(HTTPException) as refusal:
        chat(engine, text, **options)
    assert (refusal.value.status_code, refusal.value.param) == (400, param)


@pytest.mark.parametrize("has_started", [False, True])
def test_disconnect_frees_the_slot(engine, has_started):
    chat(engine)

    async def disconnect():
        parts = engine.chat(create_messages("Hello"), logit_bias={2: -100})
        task = asyncio.ensure_future(anext(parts))
        await (task if has_started else asyncio.sleep(0))
        task.cancel()
        await asyncio.wait([task])
        await parts.aclose()
        step_count = engine._backend._manager.current_batch
        await asyncio.to_thread(wait_until, lambda: not list_running_requests(engine))
        return engine._backend._manager.current_batch - step_count

    assert asyncio.run(disconnect()) < 10


def test_200_callers_share_a_small_cache_in_bounded_memory(engine):
    requests = [(f"Question {index % 4}", {"max_tokens": 20}) for index in range(200)]
    expected_texts = [generate_locally(engine.model, engine.tokenizer, text, 20) for text, _ in requests[:4]]
    initial_bytes = psutil.Process().memory_info().rss
    assert [response["content"] for response in chat_concurrently(engine, requests)] == expected_texts * 50
    assert psutil.Process().memory_info().rss - initial_bytes < 200 * 2**20


def test_closed_engine_starts_again(engine):
    expected_text = chat(engine)["content"]
    engine.close()
    assert chat(engine)["content"] == expected_text


def test_running_engine_can_be_bundled(engine):
    expected_text = chat(engine)["content"]
    with contextlib.closing(pickle.loads(pickle.dumps(engine))) as copied_engine:
        assert chat(copied_engine)["content"] == expected_text


class ScriptedBackend:
    """Generates a fixed text, since no model that is small enough for a test calls tools."""

    max_tokens = 1024

    def __init__(self, tokenizer, text):
        self.tokenizer, self.text, self.prompt = tokenizer, text, ""

    def is_running(self):
        return True

    async def generate_tokens(self, prompt_ids, max_tokens, sampler):
        self.prompt = self.tokenizer.decode(prompt_ids)
        for token_id in self.tokenizer.encode(f"{self.text}<|im_end|>")[:max_tokens]:
            yield token_id


@pytest.fixture
def create_scripted_engine(engine, monkeypatch):
    monkeypatch.setattr(engine.tokenizer, "chat_template", TOOL_TEMPLATE)

    def create(text):
        scripted_engine = cg.ChatEngine(engine.model, engine.tokenizer)
        scripted_engine._backend = ScriptedBackend(engine.tokenizer, text)
        return scripted_engine

    return create


def test_reasoning_and_tool_calls_are_parsed(create_scripted_engine):
    response = chat(create_scripted_engine(f"<think>Hm 🌧</think>Wait.{TOOL_CALL}"), tools=TOOLS, max_tokens=99)
    assert (response["reasoning_content"], response["content"]) == ("Hm 🌧", "Wait.")
    assert response["tool_calls"] == [{"name": "get_weather", "arguments": {"city": "Oslo"}}]


def test_truncated_tool_call_is_content(create_scripted_engine):
    response = chat(create_scripted_engine(TOOL_CALL), tools=TOOLS, max_tokens=10)
    assert (response["tool_calls"], response["finish_reason"]) == ([], "length")
    assert response["content"].startswith('<tool_call>{"name"')


def test_template_receives_earlier_arguments_as_a_dict(create_scripted_engine):
    call = {"id": "c", "function": {"name": "get_weather", "arguments": json.dumps({"city": "Oslo"})}}
    turns = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "Rain"}]
    chat(engine := create_scripted_engine("It rains."), create_messages("Weather?") + turns, tools=TOOLS)
    assert "assistant\n<tool_call>Oslo</tool_call>" in engine._backend.prompt
