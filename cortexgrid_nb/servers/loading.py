"""What the classes that serve Hugging Face models share. Each imports its libraries only in the replica."""

from __future__ import annotations

from pathlib import Path
from typing import Any

ADAPTER_DIRECTORY = "cortexgrid_adapter"
"""Where the weights of a peft adapter hold it, beside the files of its base model."""


def get_loading_options(config: dict[str, str]) -> dict[str, Any]:
    """Return the keywords of `from_pretrained`. Half precision is several times slower on most CPUs."""
    import torch

    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {
        "dtype": config.get("dtype", "auto" if gpu_count else "float32"),
        "device_map": {0: "cpu", 1: "cuda:0"}.get(gpu_count, "auto"),
        "trust_remote_code": config.get("trust_remote_code", "").lower() == "true",
    }


def apply_adapter(model: Any, weights: Path) -> Any:
    """Return `model`, with the adapter among `weights` merged into it if there is one."""
    if not (weights / ADAPTER_DIRECTORY).is_dir():
        return model
    from peft import PeftModel

    adapted = PeftModel.from_pretrained(model, weights / ADAPTER_DIRECTORY)
    return adapted if adapted.active_peft_config.is_prompt_learning else adapted.merge_and_unload()


def find_tokenizer_directory(weights: Path) -> Path:
    """An adapter that was saved with a tokenizer may have changed its chat template."""
    adapter = weights / ADAPTER_DIRECTORY
    return adapter if (adapter / "tokenizer_config.json").is_file() else weights
