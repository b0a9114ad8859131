"""Each caller of a batched method, and each item of `map`, gets its own result or its own error."""

import asyncio

import pytest
import requests
from support import map_in_threads
from support.in_process import serve_in_process

import cortexgrid_nb as cg
from cortexgrid_nb.calling.exchange import Address, Target

MODEL = """
    class Model:
        @cg.serve.batch(max_batch_size=4, batch_wait_timeout_s=30)
        def parse_four(self, text: list[str]):
            return list(map(int, text))
        @cg.serve.batch(max_batch_size=2, batch_wait_timeout_s=30)
        def get_option_names(self, text, **options):
            return [sorted(options)] * len(text)
        @cg.serve.batch(max_batch_size=4)
        def invert(self, number: list[int]):
            return [1 / item for item in number]
        def invert_one(self, number: int):
            return 1 / number
"""
ITEMS = [0, *range(1, 40), 0, "x", 41, object(), object(), *range(44, 80), object()]
ERROR_TYPES = {0: ZeroDivisionError, 40: ZeroDivisionError} | dict.fromkeys((41, 43, 44, 81), cg.InvalidRequest)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with serve_in_process(tmp_path_factory.mktemp("model"), MODEL) as model:
        yield model


def create_client(model, client_type=cg.Client):
    return client_type._from_target(Target("model", lambda: Address(model.url, None), None))


def post_concurrently(model, method, bodies):
    return map_in_threads(lambda body: requests.post(f"{model.url}/{method}", json=body), bodies)


def test_bad_item_fails_only_its_caller(model):
    responses = post_concurrently(model, "parse_four", [{"text": text} for text in ("1", "patient-4711", "3", "4")])
    assert responses.pop(1).status_code == 500
    assert [response.json() for response in responses] == [1, 3, 4]


def test_error_quotes_no_other_caller(model):
    texts = [f"patient-{number}" for number in range(4)]
    responses = post_concurrently(model, "parse_four", [{"text": text} for text in texts])
    assert [[text for text in texts if text in response.text] for response in responses] == [[t] for t in texts]


def test_calls_with_other_keywords_do_not_share_a_batch(model):
    responses = post_concurrently(model, "get_option_names", [{"text": ""}, {"text": "", "style": 1}])
    assert [response.json() for response in responses] == [[], ["style"]]


@pytest.mark.parametrize("method", ["invert", "invert_one"])
@pytest.mark.parametrize("is_async", [False, True])
def test_map_yields_exceptions_in_place(model, method, is_async):
    async def collect_outcomes():
        outcomes = getattr(create_client(model, cg.AsyncClient), method).map(ITEMS, return_exceptions=True)
        return [outcome async for outcome in outcomes]

    if is_async:
        outcomes = asyncio.run(collect_outcomes())
    else:
        outcomes = list(getattr(create_client(model), method).map(ITEMS, return_exceptions=True))
    for index, (item, outcome) in enumerate(zip(ITEMS, outcomes, strict=True)):
        if index in ERROR_TYPES:
            assert (isinstance(outcome, ERROR_TYPES[index]), outcome.item_index) == (True, index)
        else:
            assert outcome == 1 / item


def test_map_raises_the_exception_of_its_iterable(model):
    with pytest.raises(KeyError):
        list(create_client(model).invert.map(map({1: 1}.__getitem__, [1, 2]), return_exceptions=True))
