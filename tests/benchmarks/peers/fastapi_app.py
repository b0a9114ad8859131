"""FastAPI at its fastest: `async def`, no validation, no dependency. It has no batching, so this adds a queue."""

import asyncio
import contextlib

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from model import AUTHORIZATION, MAX_BATCH_SIZE, MODEL_DIRECTORY, PORT, load_encoder

calls = asyncio.Queue()


async def run_batches(encode):
    while True:
        batch = [await calls.get()]
        batch += [calls.get_nowait() for _ in range(min(calls.qsize(), MAX_BATCH_SIZE - 1))]
        vectors = await asyncio.to_thread(encode, [text for text, _ in batch])
        for (_, future), vector in zip(batch, vectors, strict=True):
            future.set_result(vector)


@contextlib.asynccontextmanager
async def run_lifespan(_):
    yield {"batcher": asyncio.create_task(run_batches(load_encoder()))} if MODEL_DIRECTORY else {}


app = FastAPI(lifespan=run_lifespan)


@app.post("/predict")
async def predict(request: Request):
    if request.headers["authorization"] != AUTHORIZATION:
        raise HTTPException(401)
    x = (await request.json())["x"]
    if MODEL_DIRECTORY:
        calls.put_nowait((x, future := asyncio.get_running_loop().create_future()))
        x = await future
    return JSONResponse(x)


uvicorn.run(app, port=PORT, access_log=False)
