"""OpenAI's routes for a user's class, called with OpenAI's SDK."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import requests
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from support import wait_until
from support.in_process import serve_in_process

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the SDK, about /v1/completions

TOOLS = [{"type": "function", "function": {"name": "get_weather"}}]
MODEL = """
    import itertools, json, time
    from openai.types.chat import ChatCompletionMessageFunctionToolCall as ToolCall
    class Model:
        '''A chat's last message is a script: the JSON list of the parts to yield.'''
        def __init__(self):
            self.text_count = 0
        @cg.serve.chat
        def chat(self, messages, tools=None, seed=None):
            match messages[-1]["content"]:
                case "endless":
                    yield from map(str, itertools.count())
                case "seed":
                    yield str(seed)
                case "sdk call":
                    function = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
                    yield {"tool_calls": [ToolCall(id="c", type="function", function=function)]}
                case "describe":
                    yield json.dumps({"messages": messages, "tools": tools})
                case "fail later":
                    yield "a"
                    raise ValueError("out of memory")
                case script:
                    yield from json.loads(script)
        @cg.serve.embeddings
        def embed(self, texts):
            time.sleep(0.001)
            self.text_count += len(texts)
            return [[len(text)] * 8 for text in texts]
        def get_text_count(self):
            return self.text_count
"""
OPTIONS_MODEL = """
    import json, time
    class Model:
        def __init__(self):
            self.text_count = 0
        @cg.serve.chat
        def chat(self, messages, **options):
            return json.dumps(options)
        @cg.serve.embeddings
        @cg.serve.batch(max_batch_size=64)
        def embed(self, texts: list[str]):
            self.text_count += len(texts)
            return [[len(text), self.text_count] for text in texts]
        def get_text_count(self):
            return self.text_count
"""
OTHER_ROUTES_MODEL = """
    from pathlib import Path
    class Model:
        @cg.serve.rerank
        def rerank(self, query, documents):
            return [document.count(query) for document in documents]
        @cg.serve.transcription
        def transcribe(self, file: Path, language="xx"):
            return f"{language} {file.name} {file.read_text()}"
"""


def create_model_fixture(cell):
    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, tmp_path_factory):
        with serve_in_process(tmp_path_factory.mktemp("model"), cell) as model:
            yield model

    return model


def create_messages(script):
    return [{"role": "user", "content": script if isinstance(script, str) else json.dumps(script)}]


def complete_chat(model, script, **options):
    return model.openai.chat.completions.create(model="m", messages=create_messages(script), **options)


def collect_chat(model, script, is_stream, **options):
    """Return the whole completion, which for a stream the SDK assembles."""
    if not is_stream:
        return complete_chat(model, script, **options)
    with model.openai.chat.completions.stream(model="m", messages=create_messages(script), **options) as stream:
        return stream.get_final_completion()


def assert_large_request_interleaves(model):
    def get_text_count():
        return requests.post(f"{model.url}/get_text_count").json()

    initial_count, texts = get_text_count(), ["x" * (index % 7 + 1) for index in range(30_000)]
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(requests.post, f"{model.url}/v1/embeddings", json={"input": texts})
        wait_until(lambda: get_text_count() > initial_count)
        requests.post(f"{model.url}/v1/embeddings", json={"input": "another caller"}).raise_for_status()
        assert get_text_count() < initial_count + len(texts)
    assert [item["embedding"][0] for item in response.result().json()["data"]] == list(map(len, texts))


@pytest.mark.parametrize("is_stream", [False, True])
class TestChatResults:
    model = create_model_fixture(MODEL)

    def test_stop_applies_across_chunks(self, model, is_stream):
        choice = collect_chat(model, ["one E", "N", "D two"], is_stream, stop=["END"]).choices[0]
        assert (choice.message.content, choice.finish_reason) == ("one ", "stop")

    def test_incomplete_stop_sequence_is_kept(self, model, is_stream):
        assert collect_chat(model, ["E", "Nx E", "N"], is_stream, stop="END").choices[0].message.content == "ENx EN"

    def test_stop_closes_the_generator(self, model, is_stream):
        completion = collect_chat(model, "endless", is_stream, stop="45", timeout=10)
        assert completion.choices[0].message.content == "0123"

    def test_n_gives_choices_with_distinct_seeds(self, model, is_stream):
        choices = collect_chat(model, "seed", is_stream, n=2, seed=7).choices
        assert [(choice.index, choice.message.content) for choice in choices] == [(0, "7"), (1, "8")]

    def test_usage_is_present_when_the_method_reports_none(self, model, is_stream):
        options = {"stream_options": {"include_usage": True}} if is_stream else {}
        assert collect_chat(model, ["a"], is_stream, **options).usage.total_tokens == 0

    @pytest.mark.parametrize(
        "script",
        [
            [{"tool_calls": [{"name": "get_weather", "parameters": {"city": "Oslo"}}]}],
            "sdk call",
            [
                {"tool_calls": [{"index": 0, "id": "c", "function": {"name": "get_weather", "arguments": ""}}]},
                {"tool_calls": [{"index": 0, "function": {"arguments": '{"city": '}}]},
                {"tool_calls": [{"index": 0, "function": {"arguments": '"Oslo"}'}}]},
            ],
        ],
        ids=["parameters", "sdk_object", "fragments"],
    )
    def test_tool_call_keeps_its_arguments(self, model, is_stream, script):
        (call,) = collect_chat(model, script, is_stream, tools=TOOLS).choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})

    def test_parallel_tool_calls_false_keeps_one_call(self, model, is_stream):
        script = [{"tool_calls": [{"name": "first"}, {"name": "second"}]}]
        message = collect_chat(model, script, is_stream, tools=TOOLS, parallel_tool_calls=False).choices[0].message
        assert [call.function.name for call in message.tool_calls] == ["first"]

    @pytest.mark.parametrize("key", ["refusal", "reasoning_content"])
    def test_other_text_reaches_the_caller(self, model, is_stream, key):
        assert getattr(collect_chat(model, [{key: "a"}, {key: "b"}], is_stream).choices[0].message, key) == "ab"


class TestRequests:
    model = create_model_fixture(MODEL)

    @pytest.mark.parametrize(
        ("name", "value"),
        [
            ("logprobs", True),
            ("response_format", {"type": "json_object"}),
            ("tool_choice", "required"),
            ("logit_bias", {"5": 100}),
            ("guided_regex", "a+"),
            ("n", 0),
            ("stop", [1]),
        ],
    )
    def test_field_that_would_be_dropped_is_refused(self, model, name, value):
        with pytest.raises(openai.BadRequestError, match=name) as refusal:
            complete_chat(model, ["a"], extra_body={name: value})
        assert refusal.value.param == name

    def test_sampling_fields_and_defaults_are_accepted(self, model):
        options = {"temperature": 0.7, "max_tokens": 5, "user": "u", "logprobs": False, "tool_choice": "auto"}
        assert (
            complete_chat(model, ["a"], response_format={"type": "text"}, **options).choices[0].message.content == "a"
        )

    def test_tool_choice_none_withholds_the_tools(self, model):
        completion = complete_chat(model, "describe", tools=TOOLS, tool_choice="none")
        assert json.loads(completion.choices[0].message.content)["tools"] is None

    def test_token_counts_are_recorded(self, model):
        complete_chat(model, [{"content": "a", "usage": {"prompt_tokens": 5, "completion_tokens": 2}}], n=3)
        assert (model.scopes[-1]["token_count"], model.scopes[-1]["completion_token_count"]) == (11, 6)

    def test_stream_disables_proxy_buffering(self, model):
        assert complete_chat(model, ["a"], stream=True).response.headers["x-accel-buffering"] == "no"

    def test_other_dimensions_are_refused(self, model):
        with pytest.raises(openai.BadRequestError, match="have 8 values") as refusal:
            model.openai.embeddings.create(model="m", input="a", dimensions=4)
        assert refusal.value.param == "dimensions"

    def test_embeddings_have_usage(self, model):
        assert model.openai.embeddings.create(model="m", input="a", dimensions=8).usage.total_tokens == 0

    def test_large_embeddings_request_interleaves(self, model):
        assert_large_request_interleaves(model)

    def test_completions_give_a_choice_for_each_prompt(self, model):
        completion = model.openai.completions.create(model="m", prompt=['["a", "b"]', '["c.d"]'], stop=".")
        assert [choice.text for choice in completion.choices] == ["ab", "c"]

    def test_completions_stream(self, model):
        chunks = model.openai.completions.create(model="m", prompt='["a", "b"]', stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == "ab"

    def test_responses_input_becomes_messages(self, model):
        items = [
            {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
            {"type": "function_call", "call_id": "c", "name": "get_weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "describe"},
        ]
        tools = [{"type": "function", "name": "get_weather"}]
        response = model.openai.responses.create(model="m", instructions="Be brief.", input=items, tools=tools)
        call = {"id": "c", "type": "function", "function": {"name": "get_weather", "arguments": "{}"}}
        assert json.loads(response.output_text) == {
            "messages": [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": "Weather?"},
                {"role": "assistant", "content": None, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "c", "content": "describe"},
            ],
            "tools": TOOLS,
        }

    def test_responses_stream_matches_the_sdk_schema(self, model):
        script = [{"reasoning_content": "hm"}, "a", "b", {"tool_calls": [{"name": "f", "arguments": {"x": 1}}]}]
        response = requests.post(f"{model.url}/v1/responses", json={"input": json.dumps(script), "stream": True})
        adapter, lines = TypeAdapter(ResponseStreamEvent), response.text.splitlines()
        events = [adapter.validate_json(line[6:]) for line in lines if line.startswith("data: ")]
        assert [event.delta for event in events if event.type.endswith(".delta")] == ["hm", "a", "b", '{"x": 1}']
        assert [item.type for item in events[-1].response.output] == ["reasoning", "message", "function_call"]

    def test_truncated_response_is_incomplete(self, model):
        body = {"input": json.dumps([{"content": "a", "finish_reason": "length"}])}
        response = Response.model_validate(requests.post(f"{model.url}/v1/responses", json=body).json())
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")

    def test_responses_stream_reports_a_failure(self, model):
        with pytest.raises(openai.APIError, match="out of memory"):
            list(model.openai.responses.create(model="m", input="fail later", stream=True))

    @pytest.mark.parametrize(
        ("fields", "param"),
        [
            ({"previous_response_id": "resp_1"}, "previous_response_id"),
            ({"tools": [{"type": "web_search"}]}, "tools"),
            ({"text": {"format": {"type": "json_object"}}}, "text.format"),
            ({"input": [{"content": "no role"}]}, "input"),
        ],
    )
    def test_responses_refuse_a_field_by_its_own_name(self, model, fields, param):
        with pytest.raises(openai.BadRequestError) as refusal:
            model.openai.responses.create(model="m", **{"input": "[]"} | fields)
        assert refusal.value.param == param

    def test_missing_route_names_its_decorator(self, model):
        with pytest.raises(openai.NotFoundError, match=r"@cg\.serve\.transcription"):
            model.openai.audio.transcriptions.create(model="m", file=b"audio")


class TestVariadicMethod:
    model = create_model_fixture(OPTIONS_MODEL)

    def test_options_receive_the_fields(self, model):
        completion = complete_chat(model, "a", max_completion_tokens=3, stop="\n", logprobs=True, n=1)
        assert json.loads(completion.choices[0].message.content) == {"max_tokens": 3, "stop": ["\n"], "logprobs": True}

    def test_completions_pass_the_prompt(self, model):
        assert json.loads(model.openai.completions.create(model="m", prompt="a").choices[0].text) == {"prompt": "a"}

    def test_large_batched_embeddings_request_interleaves(self, model):
        assert_large_request_interleaves(model)


def test_one_stop_string_fills_a_list_parameter(tmp_path):
    cell = """
        class Model:
            @cg.serve.chat
            def chat(self, messages, stop: list[str] | None = None):
                return str(len(stop))
    """
    with serve_in_process(tmp_path, cell) as model:
        assert complete_chat(model, "a", stop="\n").choices[0].message.content == "1"


class TestOtherRoutes:
    model = create_model_fixture(OTHER_ROUTES_MODEL)

    def test_rerank_returns_the_best_documents_first(self, model):
        body = {"query": "a", "documents": ["a", {"text": "aaa"}, "b"], "top_n": 2}
        assert requests.post(f"{model.url}/v1/rerank", json=body).json()["results"] == [
            {"index": 1, "relevance_score": 3, "document": {"text": "aaa"}},
            {"index": 0, "relevance_score": 1, "document": {"text": "a"}},
        ]

    def test_rerank_error_has_openai_shape(self, model):
        error = requests.post(f"{model.url}/v1/rerank", json={"query": "a", "documents": []}).json()["error"]
        assert (error["type"], error["param"]) == ("invalid_request_error", "documents")

    @pytest.mark.parametrize("response_format", ["json", "text"])
    def test_transcription_receives_the_file(self, model, response_format):
        options = {"language": "en", "temperature": 0, "response_format": response_format}
        result = model.openai.audio.transcriptions.create(model="m", file=("clip.wav", b"audio"), **options)
        assert getattr(result, "text", result) == "en clip.wav audio"

    def test_transcription_refuses_a_format_that_the_method_lacks(self, model):
        with pytest.raises(openai.BadRequestError) as refusal:
            model.openai.audio.transcriptions.create(model="m", file=b"audio", response_format="srt")
        assert refusal.value.param == "response_format"
