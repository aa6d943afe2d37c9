"""The private names of Hydra that we use."""

import argparse
import importlib

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import get_args_parser

__all__ = ["FileConfigSource", "SourcesRegistry", "mend_argument_parser"]


def mend_argument_parser() -> None:
    """Lets `hydra.main` start on Python 3.14, whose argparse refuses a help text that is not a string.

    Hydra 1.3 gives `--shell-completion` an object that writes its text only when the help is shown.
    """
    # The attribute `hydra.main` is the decorator, which hides the module of the same name.
    vars(importlib.import_module("hydra.main"))["get_args_parser"] = _parser_with_unchecked_help


def _parser_with_unchecked_help() -> argparse.ArgumentParser:
    # This hides the inherited check only while Hydra adds its arguments, so other parsers keep it.
    argparse.ArgumentParser._check_help = lambda parser, action: None  # type: ignore[attr-defined]
    try:
        return get_args_parser()
    finally:
        del argparse.ArgumentParser._check_help  # type: ignore[attr-defined]
