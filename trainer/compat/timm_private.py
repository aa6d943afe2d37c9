"""Every private name of timm that we use. tests/compat checks that each still does what we rely on."""

from typing import Any

from timm.models import _hub


def saved_in(folder: str) -> tuple[dict[str, Any], str, dict[str, Any]]:
    """The card, the architecture and the constructor's arguments of the model that timm saved in a folder."""
    return _hub.load_model_config_from_path(folder)
