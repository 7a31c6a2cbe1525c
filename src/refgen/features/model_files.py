"""Finds the files of a Hugging Face model or adapter, and identifies a model by them without loading it."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

from refgen.errors import RefgenError, explain_errors, file_errors, require
from refgen.features.names import ADAPTER_CONFIG, BackboneName, Kind
from refgen.files import check_schema, digest, parse_json, read_bytes

ADAPTER_WEIGHTS = "adapter_model.safetensors"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_WEIGHTS = "model.safetensors"
_CHUNK_BYTES = 2**20


def find_file(source: BackboneName | str, file_name: str) -> Path | None:
    """Find a file of a model, if it has one. That of a model on Hugging Face is downloaded."""
    name = BackboneName.parse(source)
    if name.path:
        return name.path / file_name if (name.path / file_name).is_file() else None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    fix = "Check the name, and run this once with internet access. Or give the folder that save_pretrained wrote."
    with explain_errors(f"Cannot load {name.source}", fix):  # Each hub client has its own kinds of error.
        try:
            return Path(hf_hub_download(name.source, file_name, revision=name.revision))
        except EntryNotFoundError:
            return None


def _is_cached(name: BackboneName, file_name: str) -> bool:
    """Check, without the network, whether a file of a model on Hugging Face has been downloaded."""
    from huggingface_hub import try_to_load_from_cache

    if name.kind is not Kind.HUB:
        return False
    with explain_errors(f"Cannot load {name.source}", "Give a folder that exists, or OWNER/MODEL.", (ValueError,)):
        return isinstance(try_to_load_from_cache(name.source, file_name, revision=name.revision), str)


def base_of(source: BackboneName | str) -> BackboneName | None:
    """Name the model that an adapter belongs on, or return None if `source` is a whole model.

    A relative path is looked for in the adapter's folder, beside it, and then in the current folder.
    """
    name = BackboneName.parse(source)
    is_known_whole = _is_cached(name, "config.json") and not _is_cached(name, ADAPTER_CONFIG)
    file = None if is_known_whole else find_file(name, ADAPTER_CONFIG)
    if file is None:
        return None
    require(
        not any(file.parent.glob(f"{_WEIGHTS}*")),
        f"{name.source} holds both a whole model and an adapter. Give each a folder of its own, and name one of them.",
    )
    settings = check_schema(parse_json(read_bytes(file), file), dict, file)
    base = settings.get("base_model_name_or_path")
    fix = "Set base_model_name_or_path there to the base model's folder, or to its OWNER/MODEL."
    if not base or not isinstance(base, str):
        raise RefgenError(f"{file} names no base model. {fix}")
    for folder in (name.path, name.path.parent, Path()) if name.path else ():
        if (folder / base / "config.json").is_file():
            require(
                not (folder / base / ADAPTER_CONFIG).exists(),
                f"{file} names the base model {base}, which is an adapter too. {fix}",
            )
            return BackboneName.parse(str((folder / base).resolve()))
    is_public = len(Path(base).parts) == 2 and not base.startswith((".", "/", "~"))
    require(is_public, f"{file} names the base model {base}, which is not here. {fix}")
    revision = settings.get("revision")
    return BackboneName.parse(f"{base}@{revision}" if revision else base)


def model_digest(source: BackboneName | str) -> str:
    """Digest a model's configuration and weights, or those of an adapter and its base model."""
    if base := base_of(source):
        settings_file = _require_file(source, ADAPTER_CONFIG)
        settings = parse_json(read_bytes(settings_file), settings_file)
        scaling = [settings.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")]
        return digest(model_digest(base), repr(scaling), _file_digest(_require_file(source, ADAPTER_WEIGHTS)))

    file_names = [_WEIGHTS]
    index = None if find_file(source, _WEIGHTS) else find_file(source, f"{_WEIGHTS}.index.json")
    if index:
        content = check_schema(parse_json(read_bytes(index), index), dict, index)
        file_names = sorted(set(check_schema(content.get("weight_map"), dict[str, str], index).values()))
    weights = (_file_digest(_require_file(source, file_name)) for file_name in file_names)
    return digest(_config_digest(_require_file(source, "config.json")), *weights)


def _config_digest(file: Path) -> str:
    """Digest the settings of a model, such as its rotary base, whatever their layout and whoever saved them."""
    settings = settings_without_paths(file)
    settings.pop("transformers_version", None)
    return digest(json.dumps(settings, sort_keys=True))


def settings_without_paths(file: Path) -> dict[str, Any]:
    """Read a model's JSON file, without the paths that transformers notes of where it was loaded."""

    def without_paths(settings: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in settings.items() if not key.endswith(("name_or_path", "_file"))}

    return check_schema(parse_json(read_bytes(file), file, object_hook=without_paths), dict, file)


def _require_file(source: BackboneName | str, file_name: str) -> Path:
    file = find_file(source, file_name)
    if file is None:
        raise RefgenError(f"{source} lacks the file {file_name}. Download it, or save it again with save_pretrained.")
    return file


def _file_digest(file: Path) -> str:
    status = file.stat()
    return _digest_of_version(file, status.st_size, status.st_ctime_ns)


@cache
def _digest_of_version(file: Path, size: int, changed_at: int) -> str:
    """Hash a file of gigabytes, once for each size and time of change."""
    state = hashlib.sha256()
    with file_errors("read", file), file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            state.update(chunk)
    return state.hexdigest()
