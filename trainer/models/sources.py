"""Says exactly which pretrained weights a run started from, for its records."""

import hashlib
from pathlib import Path
from typing import Any

from trainer.config.model import ModelConfig
from trainer.models import pretrained
from trainer.models.cards import WEIGHT_FILES, Card
from trainer.runtime.files import hashed


def of_weights(config: ModelConfig, card: Card) -> dict[str, Any]:
    """Their `name` without a path, and the `licence` and the file's `sha256` where those are known."""
    name, licence, hub_name, file = config.shown_name, None, None, card.file
    if isinstance(config.pretrained, str):
        file = file or (Path(card.origin) if card.is_ours else pretrained.file_of(config.pretrained))
        name = Path(config.pretrained).name
    elif config.source == "torchvision":
        from torchvision.models import get_model_weights

        name = f"torchvision's {get_model_weights(config.title)['DEFAULT']}"
    elif not file and Path(config.title).is_dir():  # A model of transformers may be named by its folder.
        file = Card(name, folder=Path(config.title)).file
    elif not file:
        import timm

        hub_name = config.title.removeprefix("hf-hub:")
        if config.source == "timm" and timm.is_model(hub_name):
            published = timm.get_pretrained_cfg(hub_name)
            hub_name, licence = (published.hf_hub_id, published.license) if published else (None, None)
        name, file = hub_name or name, _in_the_hubs_cache(hub_name) if hub_name else None
    return {"name": name, "licence": licence, "sha256": _sha256(file) if file and file.is_file() else None}


def _in_the_hubs_cache(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    repository, _, revision = name.partition("@")
    found = (try_to_load_from_cache(repository, each, revision=revision or None) for each in WEIGHT_FILES)
    return next((Path(each) for each in found if isinstance(each, str)), None)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashed(file, hashlib.sha256())
