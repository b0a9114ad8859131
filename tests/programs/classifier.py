"""A serve application in the style that users of the `cortexgrid` package write."""

import json
from pathlib import Path

from fastapi import FastAPI

import cortexgrid_nb as cortexgrid
from cortexgrid_nb import serve

app = FastAPI()


@serve.ingress(app)
class Classifier:
    def __init__(self, family: str, suffix: str, run_name: str):
        folder = Path(cortexgrid.load_model(family, suffix, run_name))
        self.threshold = json.loads((folder / "weights.json").read_text())["threshold"]
        self.labels = cortexgrid.model_config(family, suffix, run_name)["labels"].split()

    @app.post("/classify")
    async def classify(self, body: dict):
        return {"label": self.labels[body["x"] > self.threshold]}
