"""The private names of Hydra that we use."""

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry

__all__ = ["FileConfigSource", "SourcesRegistry"]
