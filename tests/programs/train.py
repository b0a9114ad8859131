"""Saves, deploys, calls and removes the classifier."""

import json
import tempfile
from pathlib import Path

import requests
from classifier import Classifier

import cortexgrid_nb as cortexgrid

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "weights.json").write_text(json.dumps({"threshold": 5}))
    need = cortexgrid.ModelRequirements(num_gpus=0.5, ram_gb=1, vram_gb=16)
    saved = cortexgrid.save_model(folder, Classifier, "sorter", "v1", requirements=need, config={"labels": "low high"})

name = saved.family, saved.suffix, saved.run_name
deployment = cortexgrid.deploy_model(*name, wait=True)
answer = requests.post(f"{deployment.url}/classify", json={"x": 7}, headers=deployment.headers).json()
(placement,) = cortexgrid.model_replica_placements(*name)
print(answer, cortexgrid.model_serving_status(*name).phase, placement.vram_mib)
cortexgrid.undeploy_model(*name)
cortexgrid.delete_model(*name)
print(cortexgrid.model_serving_status(*name).phase, cortexgrid.model_registry_status(*name))
