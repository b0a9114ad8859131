"""The whole path, from a real kernel."""

import numpy as np
import pytest
import requests
from sklearn.datasets import load_digits
from support import CellError, download_from_hub, wait_until


def test_fitted_model_outlives_kernel(grid, kernels):
    kernel = kernels()
    kernel.run("%load_ext cortexgrid_nb")
    kernel.run("""
        from sklearn.datasets import load_digits
        from sklearn.ensemble import RandomForestClassifier
        X, y = load_digits(return_X_y=True)
        forest = RandomForestClassifier(n_estimators=10).fit(X[::4], y[::4])
    """)
    cell = """
        %%cortexgrid_serve digits/forest --vram-gb 4 --as served
        class Digits:
            def predict(self, rows: list[list[float]]) -> list[int]:
                return forest.predict(rows).tolist()
    """
    kernel.run(cell, browser=True)
    outputs = [m["content"]["data"] for m in kernel.messages if "data" in m["content"] and "display" in m["msg_type"]]
    assert sum("application/vnd.jupyter.widget-view+json" in data for data in outputs) == 1
    assert "digits/forest/tester: running" in outputs[-1]["text/plain"]
    assert kernel.value("[p.vram_mib for p in served.placements()]") == [12 * 1024]
    assert kernel.value("'ray' in __import__('sys').modules") is False

    local, images = kernel.value("Digits().predict(X)"), load_digits().data
    url, headers = kernel.value("served.url, dict(served.headers)")
    assert requests.post(f"{url}/predict", json={"rows": images.tolist()}, headers=headers).json() == local
    assert kernel.value("served.client.predict(X)") == local
    assert "nothing changed" in kernel.run(cell)
    rows = kernel.value("served.grid.list_models()._repr_html_()").split("<tr>")
    assert [">running<" in row for row in rows if ">digits/forest<" in row] == [True]

    restarted = kernels()
    restarted.run("import cortexgrid_nb as cg")
    call = f"cg.connect().deployment('digits/forest').client.predict({images[:20].tolist()})"
    assert restarted.value(call) == local[:20]


@pytest.mark.heavy
def test_pretrained_onnx_model_embeds_as_it_does_locally(grid, kernels):
    directory = download_from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", "tokenizer.json")
    kernel = kernels()
    kernel.run(f"%load_ext cortexgrid_nb\nfrom pathlib import Path\ndirectory = Path({directory!r})")
    kernel.run("""
        %%cortexgrid_serve minilm/onnx --weights $directory --vram-gb 1 --as served
        import numpy as np, onnxruntime
        from tokenizers import Tokenizer

        class Embedder:
            def __init__(self, weights):
                self.tokenizer = Tokenizer.from_file(str(weights / "tokenizer.json"))
                self.session = onnxruntime.InferenceSession(weights / "onnx" / "model.onnx")

            def embed(self, text: str) -> np.ndarray:
                ids = np.array([[token for token in self.tokenizer.encode(text).ids if token]])
                feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
                vector = self.session.run(None, feed)[0][0].mean(axis=0)
                return vector / np.linalg.norm(vector)
    """)
    kernel.run("texts = ['A cat sits.', 'A kitten is sitting.', 'Taxes rose.']; local = Embedder(directory)")
    served = np.array(kernel.value("[served.client.embed(text).tolist() for text in texts]"))
    np.testing.assert_array_equal(served, kernel.value("[local.embed(text).tolist() for text in texts]"))
    assert served.shape == (3, 384)
    assert served[0] @ served[1] > served[0] @ served[2] + 0.3


def test_stop_cancels_a_deploy_and_leaves_the_previous_version(grid, kernels):
    kernel = kernels()
    kernel.run("%load_ext cortexgrid_nb\nimport time")
    cell = """
        %%cortexgrid_serve slow --vram-gb 4 --as served
        class Slow:
            def __init__(self):
                time.sleep({0})
            def run(self):
                return {0}
    """
    kernel.run(cell.format(0))
    served = grid.deployment("slow")
    kernel.start(cell.format(600))
    wait_until(lambda: "Slow.__init__" in served.status().message)
    kernel.manager.interrupt_kernel()
    with pytest.raises(CellError, match="KeyboardInterrupt"):
        kernel.finish()
    assert served.client.run() == 0
    wait_until(lambda: served.phase == "running" and len(served.get_view().replicas) == 1)
    assert served.status().version == 1
