"""Runs an earlier release of the package, from its archive in `tests/data`."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

SCRIPT = """
import json, cortexgrid_nb as cg
{import_line}
class Echo:
    def run(self):
        return 7
served = cg.connect({arguments}).deploy(Echo, "upgraded", vram_gb=20)
print(json.dumps([served.url, dict(served.headers)]))
"""


def deploy_with_release(commit, directory, arguments=""):
    """Return the URL and the headers of the model `upgraded`, whose method `run` returns 7."""
    with zipfile.ZipFile(Path(__file__).parents[1] / "data" / f"release_{commit}.zip") as archive:
        archive.extractall(root := directory / "release")
    import_line = "import cortexgrid_nb.cluster" if commit == "8a6e682" else "import cortexgrid_nb.pyfunc"
    (root / "deploy.py").write_text(SCRIPT.format(import_line=import_line, arguments=arguments))
    environment = os.environ | {"PYTHONPATH": str(root)}
    return json.loads(subprocess.check_output([sys.executable, root / "deploy.py"], env=environment).splitlines()[-1])
