"""Refuses folders whose classes may not be the intended ones, and works out the keys that settle it."""

import collections
import logging
import re
from collections.abc import Collection
from pathlib import Path

from trainer.data.images import visible_entries
from trainer.data.readers.exclusion import glob_of
from trainer.data.readers.folder_index import FolderIndex
from trainer.data.readers.folder_splits import SIDES
from trainer.data.readers.table_advice import keys_for_folder
from trainer.runtime import shell
from trainer.runtime.errors import UserError, first_few
from trainer.runtime.literals import for_override

log = logging.getLogger(__name__)

# A folder with one of these words says when, where or how its images were taken, and not what they show.
_OCCASIONS = frozenset(
    """jan january feb february mar march apr april may jun june jul july aug august sep sept september oct
    october nov november dec december mon monday tue tuesday wed wednesday thu thursday fri friday
    sat saturday sun sunday spring summer autumn fall winter morning noon afternoon evening night
    day week month year date today yesterday am pm shift old new first second early late cam camera
    cameras webcam phone mobile iphone ipad android pixel galaxy samsung huawei xiaomi canon nikon
    sony fuji fujifilm olympus panasonic lumix leica pentax kodak gopro dji drone dslr basler flir
    scanner dcim left right front back rear top bottom side north south east west indoor outdoor
    inside outside batch lot run session set part fold site line station source patient subject
    video trip img imgs image images photo photos pictures raw original originals augmented extra
    more misc web""".split()
)
_CLASS_BEFORE_A_NUMBER = r"([^/]+?)[ _.-]*\(?\d+\)?\.\w+$"
_FIRST_WORD = r"([^/_.-]+)[_.-][^/]*\.\w+$"
_LAST_WORD = r"[ _.-]([^\W\d_]+)\.\w+$"
_OWN_FOLDER = "([^/]+)/[^/]+$"
_TWO_FOLDERS = "([^/]+/[^/]+)/[^/]+$"
_PAGE_PICTURES = 2  # A data set's top folder may hold this many pictures for its README, whatever its size.
_MOST_PAGE_PICTURES = 10  # and a large one up to this many, if they are below 1% of its images
_MOST_NAMED = 5  # files for which an advised `data.exclude` has a glob each


def require_clear_classes(index: FolderIndex) -> None:
    """For the training images. Stating `data.class_depth` or `data.class_pattern` settles each doubt."""
    config = index.config
    if config.class_pattern or isinstance(config.class_depth, int):
        return
    _refuse_splits_inside(index)
    if config.class_depth == "leaf":
        _refuse_shared_leaves(index)
        return
    inner: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for folder, parts in index.folders.items():
        if len(parts) > 1:
            inner[parts[0]][parts[1]] += index.sizes[folder]
    _refuse_classes_inside_a_class(index, inner)
    _refuse_a_level_too_high(index, inner)


def _as_meant(index: FolderIndex) -> str:
    return f"If the classes are {first_few(sorted(index.names), 5)}, say so with data.class_depth=1."


def _key(name: str, text: str) -> str:
    return shell.quote(f"data.{name}={for_override(text)}")


def _refuse_splits_inside(index: FolderIndex) -> None:
    holders: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for folder, parts in index.folders.items():
        names = folder.split("/")
        for depth in range(len(names) - len(parts) + 1, len(names)):
            if side := SIDES.get(names[depth].lower()):
                holders["/".join(names[:depth])][side] = names[depth]
    for holder, sides in holders.items():
        if "train" in sides and len(sides) > 1:
            root = Path(index.config.root, holder)
            raise UserError(
                f"data.root: {root} holds the splits {', '.join(sides.values())}, whose images would all "
                f"be trained on. {_as_meant(index)}\n"
                f"To read just that folder, add: {_key('root', str(root))}"
            )
    tops = {parts[0] for parts in index.folders.values()}
    scored = [name for sides in holders.values() for side, name in sides.items() if side != "train"]
    if len(scored) >= len(tops) > 1:
        names, inside = sorted(set(scored)), "*/" if index.where == Path(index.config.root) else "*/*/"
        raise UserError(
            f"data.root: the classes of {index.where} hold folders called {first_few(names)}, whose images "
            f"would be trained on. {_as_meant(index)}\n"
            f"To leave them out, add: {index.exclusion.override_with(inside + name for name in names)}"
        )


def _refuse_shared_leaves(index: FolderIndex) -> None:
    """Fruit/Orange and Juice/Orange are two classes, but 2023/cat and 2024/cat are one."""
    parents = collections.defaultdict(set)
    for parts in index.folders.values():
        parents[parts[-1]].add(parts[:-1])
    shared = {
        leaf: some
        for leaf, some in parents.items()
        if len({tuple(name for name in parts if not _is_an_occasion(name)) for parts in some}) > 1
    }
    if 0 < len(shared) < len(parents) / 2:
        leaf, some = next(iter(shared.items()))
        folders = " and ".join(sorted("/".join([*parts, leaf]) for parts in some)[:2])
        raise UserError(
            f"data.class_depth: {folders} would be one class. If they are, say so with data.class_depth=null "
            f"{_key('class_pattern', _OWN_FOLDER)}\nTo name each class by two folders, add: "
            f"data.class_depth=null {_key('class_pattern', _TWO_FOLDERS)}"
        )


def _refuse_classes_inside_a_class(index: FolderIndex, inner: dict[str, collections.Counter[str]]) -> None:
    for top, own in inner.items():
        named = [
            name for name in own if name != top and name in index.names and name not in inner.get(name, ())
        ]
        if len(named) > 1 and len(named) > len(own) / 2:
            folder = index.relative(index.class_folders().get(top, top))
            raise UserError(
                f"data.root: {top!r} would be a class, but it holds folders of the classes "
                f"{first_few(named, 5)}. {_as_meant(index)} "
                "To put its images into those classes, use data.class_depth=leaf.\n"
                f"To leave it out, add: {index.exclusion.override_with([glob_of(folder)])}"
            )


def _refuse_a_level_too_high(index: FolderIndex, inner: dict[str, collections.Counter[str]]) -> None:
    owners = collections.Counter(name for own in inner.values() for name in own)
    kinds = {top: _kinds_among(own) for top, own in inner.items()}
    own_kinds = {top: [name for name in names if owners[name] == 1] for top, names in kinds.items()}
    nested = sum(inner[top][name] for top, names in own_kinds.items() for name in names)
    divided = [top for top, names in own_kinds.items() if len(names) > 1]
    alike = {name for names in kinds.values() for name in names}
    if all(_OCCASIONS.intersection(_words(top)) for top in index.names):  # as in site_a/0 and site_b/0
        alike.update(filter(str.isdecimal, owners))
    shared = sorted(name for name in alike if owners[name] == len(index.names))
    if len(divided) > 1 and nested > len(index.name_ids) / 2:
        leaves = {parts[-1] for parts in index.folders.values()}
        examples = first_few([f"{top}/{own_kinds[top][0]}" for top in divided], 3)
        raise UserError(
            f"data.root: the {len(index.names)} folders of {index.where} hold folders that may be the "
            f"classes, such as {examples}. {_as_meant(index)}\n"
            f"For the {len(leaves)} folders that hold the images, add: data.class_depth=leaf"
        )
    if len(shared) > 1 and len(index.names) > 1:
        raise UserError(
            f"data.root: the folders of {index.where} may be no classes, since each holds the same "
            f"sub-folders: {first_few(shared, 5)}. {_as_meant(index)}\n"
            "To take the sub-folders as the classes, add: data.class_depth=2"
        )


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower())


def _is_an_occasion(name: str) -> bool:
    """Whether a folder is named like a date, a camera or a batch. Letters such as A and B name nothing."""
    words = [word for word in _words(name) if len(word) > 1 or not word.isascii()]
    return not words or words[0] in _OCCASIONS or words[-1] in _OCCASIONS


def _kinds_among(names: Collection[str]) -> list[str]:
    """The sub-folders that are named like classes. A number counts only in front, as in 001.Albatross."""
    return [
        name
        for name in names
        if not _is_an_occasion(name) and not re.search(r"\d", re.sub(r"^\d{1,3}\D", "", name))
    ]


def way_to_classes(index: FolderIndex) -> str:
    """For training images with fewer than two classes: a sentence with the keys to add, or nothing."""
    config = index.config
    if config.class_pattern:
        return ""
    splits = [entry.name for entry in visible_entries(Path(config.root)) if entry.is_dir()]
    if keys := keys_for_folder(Path(config.root), index.where):
        return f"\nTo read the table that is there, add: {keys}"
    depths = range(max(map(len, index.folders.values()), default=0))
    for depth in depths:
        if len({parts[depth] for parts in index.folders.values() if len(parts) > depth}) > 1:
            return f"\nTo take the folders at another depth as the classes, add: data.class_depth={depth + 1}"
    paths = [*index.classless, *map(index.relative, index.paths)]
    guesses = {}
    for pattern in (_CLASS_BEFORE_A_NUMBER, _FIRST_WORD, _LAST_WORD):
        found = [match[1] for path in paths if (match := re.search(pattern, path))]
        if 1 < len(names := sorted(set(found))) <= len(found) / 2 > len(paths) / 4:
            guesses[pattern] = names
    if guesses:  # Words are likelier classes than numbers.
        pattern = min(guesses, key=lambda each: guesses[each][0].isdecimal())
        keys = ("data.class_depth=null " if config.class_depth else "") + _key("class_pattern", pattern)
        return f"\nTo take {first_few(guesses[pattern], 5)} from the files' names, add: {keys}"
    if index.classless and any(name.lower() not in SIDES for name in splits) and not config.class_depth:
        return f"\nIf {index.where.name} is a class, add: data.class_depth=1"
    return " If the files' names hold the classes, set data.class_pattern."


def require_none_dropped(index: FolderIndex) -> None:
    """Refuses images that have no class or cannot be read, unless they are too few to matter."""
    config, count = index.config, len(index.name_ids)
    loose, unread = list(index.classless), _without_a_readable_twin(index)
    is_nested = any(index.folders.values())
    are_page_pictures = is_nested and not any(index.classless.values())
    allowed = max(_PAGE_PICTURES, min(_MOST_PAGE_PICTURES, count // 100)) if are_page_pictures else 0
    if config.reader_version > 1 and len(loose) > allowed:
        if not (config.class_pattern or are_page_pictures):
            raise UserError(
                f"data.class_depth: {len(loose)} image(s), such as {first_few(loose, 3)}, are in no "
                f"folder at depth {config.class_depth}. data.exclude can leave them out.\n"
                "To take each image's own folder as its class, add: data.class_depth=leaf"
            )
        reason = "do not match data.class_pattern" if config.class_pattern else "are in no class folder"
        raise UserError(_left_out(index, loose, reason, _globs_for(index, loose)))
    # However few they are in the whole set, they may be most of a rare class.
    lost = collections.Counter(name for path in unread if (name := index.unsupported[path]))
    kept = collections.Counter(index.name_ids if lost else ())
    starves_a_class = any(some > kept[index.names.get(name, -1)] for name, some in lost.items())
    if config.reader_version > 1 and (len(unread) > config.max_unreadable * count or starves_a_class):
        globs = sorted({f"*{Path(path).suffix}" for path in unread})
        reason = "are in a format that cannot be read, or have no image's extension. Convert or rename them"
        raise UserError(_left_out(index, unread, reason, globs))
    for paths, reason in ((loose, "no class folder"), (unread, "a format that cannot be read")):
        if paths:
            log.warning(f"{len(paths)} image(s) are left out, being in {reason}: {first_few(paths, 5)}")


def _left_out(index: FolderIndex, paths: list[str], reason: str, globs: list[str]) -> str:
    return (
        f"data.root: {len(paths)} image(s) of {index.where}, such as {first_few(paths, 3)}, {reason}.\n"
        f"To leave them out, add: {index.exclusion.override_with(globs)}"
    )


def _without_a_readable_twin(index: FolderIndex) -> list[str]:
    """No photo is lost where a.dng or a.jpg.bak lies beside a.jpg."""
    stems = {index.relative(path).rpartition(".")[0] for path in index.paths} if index.unsupported else set()
    return [
        path for path in index.unsupported if stems.isdisjoint(path.rsplit(".", cuts)[0] for cuts in (1, 2))
    ]


def _globs_for(index: FolderIndex, paths: list[str]) -> list[str]:
    """Globs that match these images and no other."""
    if len(paths) <= _MOST_NAMED:
        return list(map(glob_of, paths))
    globs: dict[str, None] = {}
    above_classes = {
        each[:end] for each in index.folders for end in range(len(each) + 1) if each[end:][:1] in "/"
    }
    for path in paths:
        folder = path.rpartition("/")[0]
        if folder in index.folders:
            globs[glob_of(path)] = None
        elif folder and folder not in above_classes:
            globs[glob_of(folder)] = None
        else:
            globs[f"{glob_of(folder).rstrip('/')}/*{Path(path).suffix}"] = None
    return list(globs)
