"""Finding a model's files, in a folder or on the Hugging Face hub."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from latentserve.errors import ConfigError

log = logging.getLogger(__name__)

SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt"]
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def find_model(model: str, *, weights: bool) -> Path:
    """The folder of `model`. A hub name is downloaded, its safetensors only if `weights`."""
    folder = Path(model).expanduser()
    if model and folder.is_dir():
        return folder
    if folder.is_file():
        raise ConfigError(f"{model} is a file. Name the folder that holds config.json and the safetensors.")
    if not HUB_NAME.fullmatch(model):
        raise ConfigError(f"There is no folder {model!r}. Name a model's folder, or a hub model as ORG/NAME.")
    return _download(model, weights)


def _download(name: str, weights: bool) -> Path:
    import httpx
    from huggingface_hub import errors, snapshot_download

    log.info("Fetching the %s of %s, unless cached", "weights" if weights else "config and tokenizer", name)
    patterns = [*SMALL_FILES, "*.safetensors"] if weights else SMALL_FILES
    try:
        # Subfolders hold other formats of the same weights. Offline, this returns the cached copy.
        return Path(
            snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*", "consolidated*"])
        )
    except errors.GatedRepoError as error:
        raise ConfigError(f"{name} is gated. Accept its terms on the hub, and set HF_TOKEN.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ConfigError(
            f"{name!r} is neither a folder nor a hub model. Check the name, or set HF_TOKEN if it is private."
        ) from error
    except (OSError, httpx.HTTPError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ConfigError(
            f"{name!r} is not a folder, and could not be downloaded ({cause}). Check the name, the network, "
            "HF_HUB_OFFLINE and the disk under HF_HOME, or name a folder that holds the model."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, in any Unicode encoding, with or without a byte-order mark."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Is this a model's folder?") from error
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON ({error}). Correct it, or download it again.") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{path} does not hold a JSON object. Download it again.")
    return content
