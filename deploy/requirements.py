"""Prints what an image installs, from pyproject.toml: `python deploy/requirements.py gateway|worker`."""

import sys
import tomllib
from pathlib import Path

text = (Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8")
project = tomllib.loads(text)["project"]
extras = project["optional-dependencies"]
gateway_part = text[: text.index("# Workers only")]
images = {
    "gateway": tomllib.loads(gateway_part + "]")["project"]["dependencies"] + extras["postgres"],
    "worker": project["dependencies"] + extras["adapters"] + extras["quantize"],
}
print(*images[sys.argv[1]], sep="\n")
