"""What a deploy with no class serves, and what it refuses, from a model's metadata alone."""

import json
from types import SimpleNamespace

import pytest
from support.snapshots import SnapshotBuilder

import cortexgrid_nb as cg
from cortexgrid_nb.client.server_selection import select_server
from cortexgrid_nb.client.vram_estimate import estimate_model_memory
from cortexgrid_nb.registry.sources import download_source

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
}


def write_model(directory, documents):
    directory.mkdir(exist_ok=True)
    for name, document in documents.items():
        (directory / name).write_text(json.dumps(document))
    (directory / ("adapter_model.safetensors" if "adapter_config.json" in documents else "model.safetensors")).touch()
    return directory


def select(source, task=None, pip=(), **config):
    with select_server(source, None, task, config, pip) as server:
        return server


@pytest.mark.parametrize(
    ("config", "other_file", "class_name", "task"),
    [
        (LLAMA_8B, None, "LanguageModel", None),
        ({"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True}, None, "LanguageModel", None),
        ({"architectures": ["Qwen3ForCausalLM"]}, "modules.json", "Embedder", None),
        ({"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}, None, "Reranker", None),
        ({"architectures": ["BertForSequenceClassification"]}, None, "TextPipeline", "text-classification"),
        ({"architectures": ["WhisperForConditionalGeneration"]}, None, "Transcriber", "automatic-speech-recognition"),
        ({"architectures": ["ViTForImageClassification"]}, None, "ImagePipeline", "image-classification"),
    ],
)
def test_files_decide_the_class(tmp_path, config, other_file, class_name, task):
    server = select(write_model(tmp_path, {"config.json": config} | ({other_file: {}} if other_file else {})))
    assert (server.cls.__name__, server.config.get("task")) == (class_name, task)


def test_task_overrides_the_files(tmp_path):
    assert select(write_model(tmp_path, {"config.json": LLAMA_8B}), "feature-extraction").cls.__name__ == "Embedder"


@pytest.mark.parametrize(
    ("documents", "options", "message"),
    [
        ({}, {}, "no config.json.*--weights of a class"),
        ({"config.json": {"architectures": ["Unknown"]}}, {}, "do not state its task.*--task"),
        ({"config.json": LLAMA_8B}, {"task": "dancing"}, "'dancing' is not supported"),
        ({"config.json": LLAMA_8B | {"auto_map": {"AutoModel": "own.Model"}}}, {}, "trust_remote_code=true"),
        ({"config.json": LLAMA_8B}, {"dtype": "int3"}, "dtype='int3' must match"),
        ({"adapter_config.json": {"base_model_name_or_path": "/absent"}}, {}, "base model '/absent'"),
    ],
)
def test_refusal_names_the_next_step(tmp_path, documents, options, message):
    with pytest.raises(cg.InvalidRequest, match=message):
        select(write_model(tmp_path, documents), **options)


def test_adapter_is_stored_with_its_base(tmp_path):
    base = write_model(tmp_path / "base", {"config.json": LLAMA_8B})
    adapter = write_model(tmp_path / "adapter", {"adapter_config.json": {"base_model_name_or_path": str(base)}})
    with download_source(select(adapter).location, tmp_path / "downloads") as source:
        paths = {path.relative_to(source.path).as_posix() for path in source.path.rglob("*.safetensors")}
    assert paths == {"model.safetensors", "cortexgrid_adapter/adapter_model.safetensors"}


def test_user_requirement_replaces_the_default(tmp_path):
    packages = select(write_model(tmp_path, {"config.json": LLAMA_8B}), pip=["torch==2.17.0"]).pip
    assert [spec for spec in packages if spec.startswith("torch")] == ["torch==2.17.0"]


def test_estimate_counts_the_kv_cache():
    sizes = {"model.safetensors": 15 * 2**30}
    with_cache, without_cache = (estimate_model_memory(sizes, LLAMA_8B, {}, has_cache=flag) for flag in (True, False))
    # 32,768 tokens of 2 x 32 layers x 8 heads x 128 values x 2 bytes are 4 GiB.
    assert 4 <= with_cache.preferred_vram_gb - without_cache.preferred_vram_gb <= 5


@pytest.mark.parametrize(("gpu_gib", "expected_vram_gb"), [(0, 0), (20, 20), (80, 23.25)])
def test_reservation_adapts_to_the_grid(gpu_gib, expected_vram_gb):
    estimate = estimate_model_memory({"model.safetensors": 15 * 2**30}, LLAMA_8B, {}, has_cache=True)
    node = SnapshotBuilder(node=gpu_gib).nodes["node"]
    assert estimate.choose_vram_gb([node], cg.ModelRequirements(), is_auto=True) == expected_vram_gb


def test_model_that_cannot_fit_is_refused_before_its_weights_download(grid, tmp_path, monkeypatch):
    files = [("config.json", 500), ("model.safetensors", 140 * 2**30)]
    siblings = [SimpleNamespace(rfilename=name, size=size) for name, size in files]
    directory, downloaded_names = write_model(tmp_path, {"config.json": LLAMA_8B}), []

    def download_file(repository, name, **options):
        downloaded_names.append(name)
        return directory / name

    info = SimpleNamespace(siblings=siblings, sha="0" * 40, pipeline_tag=None)
    monkeypatch.setattr("huggingface_hub.model_info", lambda *args, **options: info)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    with pytest.raises(cg.DoesNotFit, match=r"needs 141.* the largest is 24"):
        grid.deploy("hf://org/large", "chat/large")
    assert downloaded_names == ["config.json"]
