"""The globs of `data.exclude`."""

import fnmatch
import glob
import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence

from trainer.runtime import shell
from trainer.runtime.errors import first_few
from trainer.runtime.literals import for_override

log = logging.getLogger(__name__)


class Exclusion:
    """Says which paths below the root are left out, and counts them. Paths have `/` between their parts."""

    def __init__(self, globs: Sequence[str]) -> None:
        self.globs = globs
        self._leaving = {each: _compiled(each) for each in globs if not each.startswith("!")}
        self._keeping = [_compiled(each[1:]) for each in globs if each.startswith("!")]
        self._matched: set[str] = set()
        self._left_out = 0

    def leaves_out(self, path: str) -> bool:
        is_left_out = bool(self._leaving) and self._matches(path)
        self._left_out += is_left_out
        return is_left_out

    def covers(self, folder: str) -> bool:
        """Whether a whole folder is left out."""
        return self._matches(f"{folder}/")

    def _matches(self, path: str) -> bool:
        plain = unicodedata.normalize("NFC", path)
        hits = [each for each, pattern in self._leaving.items() if pattern.match(plain)]
        self._matched.update(hits)
        return bool(hits) and not self.keeps(plain)

    def keeps(self, path: str) -> bool:
        """Whether a glob that starts with `!` says that this file is wanted."""
        return any(pattern.match(unicodedata.normalize("NFC", path)) for pattern in self._keeping)

    def announce(self) -> None:
        if self._left_out:
            log.info(f"data.exclude leaves out {self._left_out:,} image(s).")
        if idle := [each for each in self._leaving if each not in self._matched]:
            log.warning(f"data.exclude: {first_few(idle)} matches no training or validation image.")

    def override_with(self, more: Iterable[str]) -> str:
        """The argument to paste, which has today's globs too."""
        globs = (
            each if re.fullmatch(r"\*[\w.*/-]*", each, re.ASCII) else for_override(each)
            for each in [*self.globs, *more]
        )
        return shell.quote(f"data.exclude=[{','.join(globs)}]")


def glob_of(path: str) -> str:
    """A glob for just this file or folder."""
    return f"./{glob.escape(path)}"


def _compiled(pattern: str) -> re.Pattern[str]:
    """A glob matches a path or a folder above it. Unless it starts with `./`, it may start in any folder."""
    plain = unicodedata.normalize("NFC", pattern).replace("\\", "/").rstrip("/")
    body = re.sub(r"^(\.?/|\*\*/)+", "", plain)
    starts = [""] if plain.startswith(("./", "/")) else ["", "*/"]
    # `a/**/b` matches `a/b` too, as it does in other tools.
    bodies = dict.fromkeys([body, body.replace("/**/", "/")])
    forms = (start + each + end for start in starts for each in bodies for end in ("", "/*"))
    return re.compile("|".join(map(fnmatch.translate, forms)))
