"""Explains the two ways in which a model's own Python code fails: it is not trusted, or it is out of date."""

import importlib.metadata
import traceback
from pathlib import Path

from workers.checkpoint.weight_files import read_json
from workers.common.settings import ModelSettings

MODULES = "transformers_modules"  # the folder that transformers copies such code to, and imports it from


def is_untrusted(error: BaseException) -> bool:
    """Whether transformers refused to run a repository's code. A hub kernel's errors name the same argument."""
    frames = traceback.extract_tb(error.__traceback__)
    return bool(frames) and frames[-1].name == "resolve_trust_remote_code"


def explain(error: BaseException, settings: ModelSettings, folder: Path) -> str | None:
    """A message, if the model's code is the cause of `error`."""
    if not settings.trust_remote_code:
        if not is_untrusted(error):
            return None
        return (
            f"{settings.model} needs Python code from its own repository. Read the code in {folder}, and if you "
            "trust it add --trust-remote-code, with --revision to keep to what you read."
        )
    if "This modeling file requires" in str(error):
        return f"The code of {settings.model} needs a package that is not installed. {error}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if MODULES in Path(frame.filename).parts]
    config = read_json(folder / "config.json")
    # Old code often fails inside transformers, which expects something of it that it lacks.
    if not frames and not ("auto_map" in config and isinstance(error, AttributeError | TypeError | ImportError)):
        return None
    where = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    written = f" It was saved with transformers {version}." if (version := config.get("transformers_version")) else ""
    return (
        f"The code of {settings.model} does not fit transformers {importlib.metadata.version('transformers')}: "
        f"{type(error).__name__}{where}: {error}.{written} Try a newer --revision, or a port of the model that "
        "needs no --trust-remote-code."
    )
