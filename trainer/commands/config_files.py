"""Makes Hydra read config files through `yaml_files`, which knows encodings, limits and line numbers."""

import io
from pathlib import Path
from typing import Any

import yaml
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.compat import hydra_private
from trainer.config import stored_table, yaml_files
from trainer.runs.folders import holds_a_run
from trainer.runtime.errors import UserError
from trainer.runtime.literals import with_text_quoted, without_references


# Hydra lets a source stand for its own only if the class has the same name.
class FileConfigSource(hydra_private.FileConfigSource):
    def _file(self, config_path: str) -> Path:
        stem = Path(self.path, config_path)
        named = stem if stem.suffix.lower() in (".yaml", ".yml") else stem.with_name(f"{stem.name}.yaml")
        return named if named.is_file() or named == stem else named.with_suffix(".yml")

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path).is_file()

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        if not path.is_file():
            return super().load_config(config_path)
        text = yaml_files.checked_text(path)
        try:
            config = OmegaConf.load(io.StringIO(with_text_quoted(text)))
        except (yaml.YAMLError, OmegaConfBaseException, OSError, ValueError) as error:
            raise UserError(yaml_files.describe(error, path, text)) from None
        if not isinstance(config, DictConfig) and "/" not in config_path:
            raise UserError(f"{path}: a config holds keys and values, but this is a list.")
        if path.name == "config.yaml" and "defaults" not in config and holds_a_run(path.parent):
            # A run saves only its own keys, and none of Hydra's.
            config = OmegaConf.merge({"defaults": ["_hydra", "_self_"]}, config)
            data: Any = OmegaConf.to_container(config).get("data")  # type: ignore[union-attr]
            if isinstance(data, dict) and (table := stored_table.found_again(data, path.parent)):
                config.data.train_list = without_references(table)
        return ConfigResult(self.provider, self.full_path(), config, self._get_header_dict(text[:512]))


def install() -> None:
    hydra_private.SourcesRegistry.instance().types[FileConfigSource.scheme()] = FileConfigSource
