"""The globs of `data.exclude`."""

import collections
import fnmatch
import glob
import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence

from trainer.runtime import shell
from trainer.runtime.literals import for_override

log = logging.getLogger(__name__)


class Exclusion:
    """Says which paths below the root are left out, and counts them. Paths have `/` between their parts."""

    def __init__(self, globs: Sequence[str]) -> None:
        self.globs = globs
        self._leaving = {each: _compiled(each) for each in globs if not each.startswith("!")}
        self._keeping = [_compiled(each[1:]) for each in globs if each.startswith("!")]
        self._counts = collections.Counter[str]()  # of the globs that have matched

    def leaves_out(self, path: str) -> bool:
        hits = self._hits(path) if self._leaving else ()
        for each in hits:
            self._counts[each] += 1
        return bool(hits)

    def covers(self, folder: str) -> bool:
        """Whether a whole folder is left out."""
        hits = self._hits(f"{folder}/")
        self._counts.update(dict.fromkeys(hits, 0))
        return bool(hits)

    def _hits(self, path: str) -> list[str]:
        plain = unicodedata.normalize("NFC", path)
        hits = [each for each, pattern in self._leaving.items() if pattern.match(plain)]
        return [] if hits and self.keeps(plain) else hits

    def keeps(self, path: str) -> bool:
        """Whether a glob that starts with `!` says that this file is wanted."""
        return any(pattern.match(unicodedata.normalize("NFC", path)) for pattern in self._keeping)

    def announce(self) -> None:
        for each in self._leaving:
            if self._counts[each]:
                log.info(f"data.exclude: {each} leaves out {self._counts[each]:,} image(s).")
            elif each not in self._counts:
                log.warning(f"data.exclude: {each} matches none of the training or validation images.")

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
