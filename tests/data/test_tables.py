"""Lists whose columns are declared, and plain lists that could be misread."""

import csv
import io
import json
import shlex
import sys
from pathlib import Path

import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from tests.data.test_files import paths
from trainer.commands import cli
from trainer.config.data import Columns, ListData
from trainer.config.schema import convert
from trainer.runtime.errors import UserError

FILES = [
    "a.png",
    "b.png",
    "c1d09.jpg",
    "c2.jpg",
    "img/1.png",
    'say "hi", 2;3.png',
    "é 猫.png",
    "#7.png",
    "x|y.png",
]
if sys.platform == "win32":  # No name may hold a double quote or a bar there.
    FILES = [name.replace('"', "'").replace("|", "!") for name in FILES]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("tables")
    for name in (*FILES, "é.png", "狗.png"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()
    return root


def configured(root, *overrides):
    """Overrides are parsed as the command line's are. Composing a whole config would take far longer."""
    values = {"root": str(root), "train_list": "t.csv", "val_list": "t.csv", "columns": {}}
    for override in OverridesParser.create().parse_overrides(cli.all_for_hydra("train", overrides)):
        section, _, key = override.key_or_group.rpartition(".")
        {"data": values, "data.columns": values["columns"]}[section][key] = override.value()
    return convert(ListData, {"name": "list", **values}, "data").with_absolute_paths()


def read(root, text, overrides="", encoding="utf-8"):
    (root / "t.csv").write_bytes(text.encode(encoding))
    return configured(root, *shlex.split(overrides)).build()


def refused(root, text, overrides="", encoding="utf-8"):
    with pytest.raises(UserError) as raised:
        read(root, text, overrides, encoding)
    return str(raised.value)


def records(data, root, split="train"):
    images = getattr(data, split)
    names = [Path(path).relative_to(root).as_posix() for path in paths(images)]
    if images.labels.dim() == 1:
        return list(zip(names, (data.classes[label] for label in images.labels), strict=True))
    rows = (
        {name: value for name, value in zip(data.classes, row, strict=True) if value}
        for row in images.labels.tolist()
    )
    return list(zip(names, rows, strict=True))


CELLS = st.text("ab猫é 01.,;|\t\"'#\n-", max_size=6)
NAMES = CELLS.map(str.strip).filter(bool)
DIALECTS = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;\t| "),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        "lineterminator": st.sampled_from(["\n", "\r\n"]),
    }
)


def written(root, rows, dialect, encoding, **settings):
    """The loaded data, or None if it is refused."""
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    (root / "t.csv").write_bytes(text.getvalue().encode(encoding))
    named = "gb18030" if encoding == "gb18030" else None
    config = ListData(
        root=str(root), train_list="t.csv", val_list="t.csv", encoding=named, conflicts="keep", **settings
    )
    return config.with_absolute_paths().build()


@given(
    st.lists(st.tuples(st.sampled_from(FILES), NAMES, CELLS), max_size=5),
    st.permutations(range(3)),
    DIALECTS,
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "gb18030"]),
    st.booleans(),
    st.booleans(),
)
def test_a_declared_table_is_read_back_exactly(root, rows, order, dialect, encoding, header, delimiter):
    rows = [("a.png", "one", "x"), *rows, ("b.png", "two", "y")]
    if dialect["delimiter"] == " ":  # Between spaces, a blank cell cannot be seen.
        dialect["quoting"] = csv.QUOTE_ALL
    table = [[row[place] for place in order] for row in [("file", "kind of", "note")] * header + rows]
    columns = Columns("file", "kind of") if header else Columns(order.index(0), order.index(1))
    meant = {label: label for _, label, _ in rows}  # Some are spelt alike, or look like a missing value.
    between = dialect["delimiter"] if delimiter else None
    data = written(root, table, dialect, encoding, columns=columns, delimiter=between, label_map=meant)
    assert records(data, root) == [row[:2] for row in rows]


TARGETS = st.sampled_from(["0", "1", "", "0.5", "1.0", "0,5"])


@given(
    st.lists(st.tuples(st.sampled_from(FILES[:5]), TARGETS, TARGETS, TARGETS), min_size=1, max_size=4),
    DIALECTS,
    st.booleans(),
)
def test_no_column_of_a_multi_label_table_is_lost_or_shifted(root, rows, dialect, declared):
    names, rows = ["x", "label", "z"], [*rows, ("é.png", "1", "0", "0")]
    columns = Columns("path", tuple(names)) if declared else Columns()
    if dialect["delimiter"] == " ":
        dialect["quoting"] = csv.QUOTE_ALL
    try:
        data = written(root, [["path", *names], *rows], dialect, "utf-8", columns=columns, multilabel=True)
    except UserError as error:
        assert not declared
        assert {"", "0,5"} & {cell for row in rows for cell in row}, error
    else:
        expected = [[float(cell.replace(",", ".") or 0) for cell in row[1:]] for row in rows]
        assert data.train.labels.tolist() == expected


@given(
    st.lists(
        st.tuples(
            st.sampled_from(FILES[:5]),
            st.sampled_from(["cat", "dog"]),
            st.sampled_from(["train", "lot 7", "3", "x"]),
        ),
        min_size=2,
        max_size=5,
    ),
    st.sampled_from([",", ", ", ";", "\t", " "]),
    st.sampled_from(["species", "label"]),
)
def test_an_undeclared_third_column_never_becomes_part_of_a_class(root, rows, between, heading):
    (root / "t.csv").write_text(
        "".join(between.join(row) + "\n" for row in [("file", heading, "more"), *rows])
    )
    try:
        data = (
            ListData(root=str(root), train_list="t.csv", val_list="t.csv", conflicts="keep")
            .with_absolute_paths()
            .build()
        )
    except UserError as error:
        assert "t.csv" in str(error)
    else:
        assert records(data, root) == [row[:2] for row in rows]


PETS = [("a.png", "cat"), ("b.png", "dog")]
MULTI = "data.multilabel=true"


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        ("file, species, split\na.png, cat, train\nb.png, dog, val\n", "", PETS),
        ("a.png, cat, train\nb.png, dog, val\n", "", PETS),
        ("a.png cat train\nb.png dog train\n", "", PETS),
        ("a.png, cat, lot x\nb.png, dog, lot y\n", "", PETS),
        ("file species lot\na.png cat x\nb.png dog y\n", "", PETS),
        ("image_id,label,lot\nc1d09,ok,7\nc2,bad,8\n", "", [("c1d09.jpg", "ok"), ("c2.jpg", "bad")]),
        (",photo name,2020\n0,a.png,cat\n1,b.png,dog\n", "", PETS),
        ("a.png  1.0   mono\nb.png  0.33  poly\n", "", [("a.png", "1.0"), ("b.png", "0.33")]),
        ("cat;a.png\ndog;b.png\n", "", PETS),
        ("a.png,scab rust\nb.png,rust\n", MULTI, [("a.png", {"rust": 1, "scab": 1}), ("b.png", {"rust": 1})]),
        (
            "path,a,b,c\na.png,1,1,\nb.png,,1,1\n",
            MULTI,
            [("a.png", {"a": 1, "b": 1}), ("b.png", {"b": 1, "c": 1})],
        ),
        ("path,a,b,c\na.png,1,0,\nb.png,0,1,\n", MULTI, [("a.png", {"a": 1}), ("b.png", {"b": 1})]),
        ("path\ta\tb\na.png\t0,0\t1,0\nb.png\t1,0\t0,0\n", MULTI, [("a.png", {"b": 1}), ("b.png", {"a": 1})]),
        ("path,label\na.png,cat\nb.png,dog\n", "data.columns.label=1", PETS),
    ],
)
def test_a_refusal_has_the_keys_that_make_the_file_load(root, text, overrides, expected):
    keys = refused(root, text, overrides).rpartition("add: ")[2]
    assert records(read(root, text, f"{overrides} {keys}"), root) == expected


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        ("image,bottle,cap,label\na.png,1,0,1\n", MULTI, [("a.png", {"bottle": 1, "label": 1})]),
        ("/a.png cat\n/b.png dog\n", "", PETS),
        ("a,cat\nb,dog\n", "data.suffix=.png", PETS),
        ("path,label\na.png,10 euro\nb.png,5 euro\n", "", [("a.png", "10 euro"), ("b.png", "5 euro")]),
        ("a.png,007\nb.png,7\n", "data.columns.path=0 data.delimiter=,", [("a.png", "007"), ("b.png", "7")]),
        (
            "Export\nsep=;\n# f;l\na.png;cat\nb.png;dog;\n",
            "data.columns.path=f data.columns.label=l",
            PETS,
        ),
        (
            'a.png,"sea lion;dog"\nb.png,\n',
            f"{MULTI} data.columns.label=1 data.tag_separator=;",
            [("a.png", {"dog": 1, "sea lion": 1}), ("b.png", {})],
        ),
        (
            "a.png\t['x y', 'z']\nb.png\t[]\n",
            f"{MULTI} data.columns.label=1",
            [("a.png", {"x y": 1, "z": 1}), ("b.png", {})],
        ),
        (
            "a.png,0 2\nb.png,1\n",
            f"{MULTI} data.columns.label=1",
            [("a.png", {"0": 1, "2": 1}), ("b.png", {"1": 1})],
        ),
        (
            "a.png\t0,1\nb.png\t1,1\n",
            f"{MULTI} data.columns.label=1",
            [("a.png", {"1": 1}), ("b.png", {"0": 1, "1": 1})],
        ),
    ],
)
def test_what_loads_as_it_is_written(root, text, overrides, expected):
    assert records(read(root, text, overrides), root) == expected


@pytest.mark.parametrize(("encoding", "name"), [("cp1252", "é"), ("gbk", "狗")])
def test_another_encoding_is_named_and_then_read(root, encoding, name):
    text = f"{name}.png,{name}\nb.png,dog\n"
    assert f"data.encoding={encoding}" in refused(root, text, encoding=encoding)
    assert records(read(root, text, f"data.encoding={encoding}", encoding), root)[0] == (f"{name}.png", name)


DECLARED = "data.columns.path=f data.columns.label=l"


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        ("img/0.pgn,cat\na.png,dog\nb.png,fox\n", "", "line 1: there is no file 'img/0.pgn'"),
        ("img0,cat\na.png,dog\nb.png,cat\n", "", "line 1: there is no file 'img0'"),
        ("img/0.pgn,0.0,1.0\na.png,1,0\n", MULTI, "line 1: there is no file"),
        ("path,a,b\n-,yes/no,yes/no\na.png,1,0\n", MULTI, "two lines could name the classes"),
        ("a.png,1,1,\nb.png,,1,1\n", MULTI, "line 2: a cell is blank"),
        ("f,l,n\na.png,cat,1\nb.png,dog\n", DECLARED, "line 3: it has 2 cells"),
        ("f,l\na.png,cat,tabby\nb.png,dog\n", DECLARED, "line 2: it has 3 cells"),
        ("f,l\na.png,\nb.png,dog\n", DECLARED, "line 2: its label is blank"),
        ('f,l,n\na.png,cat,"5\nb.png,dog,7"\nc2.jpg,fox,\n', DECLARED, "line 2: a quote that is not closed"),
        ('f,l\na.png,"cat\nb.png,dog\n', DECLARED, "line 2: its quotes do not pair up"),
        ("a.png,cat\nf,l\nb.png,dog\n", DECLARED, "line 1: this record stands above the header"),
        ("f,l\na.png,cat\nf,l\nb.png,dog\n", DECLARED, "line 3: there is no file 'f'"),
        ("f,l,l\na.png,cat,dog\n", DECLARED, "2 columns have that name"),
        ("f,lable\na.png,cat\n", "data.columns.path=f data.columns.label=label", "Did you mean 'lable'"),
        (
            "f,l,s\na.png,cat,holdout\n",
            f"{DECLARED} data.columns.split=s data.val_list=null",
            "its split is 'holdout'",
        ),
        ("a.png,x;y\nb.png,x\n", f"{MULTI} data.columns.label=1", "data.tag_separator=;"),
        ("a.png 0\n", "data.encoding=klingon", "no text encoding"),
    ],
)
def test_what_would_be_misread_is_refused_by_line(root, text, overrides, expected):
    assert expected in refused(root, text, overrides)


@pytest.mark.parametrize("header", ["path\t{},{}", "path {} {}", "path,{},{}"])
def test_the_columns_of_two_lists_are_matched_by_name(root, header):
    row = header.replace("path", "a.png").format(1, 0)
    (root / "v.csv").write_text(f"{header.format('dog', 'cat')}\n{row}\n")
    data = read(root, f"{header.format('cat', 'dog')}\n{row}\n", f"{MULTI} data.val_list=v.csv")
    assert (records(data, root), records(data, root, "val")) == (
        [("a.png", {"cat": 1})],
        [("a.png", {"dog": 1})],
    )
    (root / "v.csv").write_text(f"{header.format('dog', 'fox')}\n{row}\n")
    assert "its header has the classes" in refused(
        root, f"{header.format('cat', 'dog')}\n{row}\n", f"{MULTI} data.val_list=v.csv"
    )


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("n.json", json.dumps(["tench", "0 stars"], indent=1)),
        ("n.json", json.dumps({"1": "0 stars", "0": "tench"})),
        ("n.txt", json.dumps({"0 stars": 1, "tench": 0}, indent=2)),
    ],
)
def test_class_names_may_be_json(root, file, content):
    (root / file).write_text(content)
    assert read(root, "a.png 0\nb.png 1\n", f"data.class_names={file}").classes == ["tench", "0 stars"]


def test_names_that_start_with_numbers_are_kept_or_doubted(root, caplog):
    stars = ["0 stars", "1 star", "2 stars"]
    (root / "n.txt").write_text("\n".join(stars))
    assert "may be an index or part of the name" in refused(
        root, "a.png 0\nb.png 2\n", "data.class_names=n.txt"
    )
    named = "path,label\na.png,2 stars\nb.png,0 stars\nc2.jpg,1 star\n"
    assert read(root, named, "data.class_names=n.txt").train.labels.tolist() == [2, 0, 1]
    (root / "n.txt").write_text("0,crane\n1,crane\n")
    read(root, "a.png 0\nb.png 1\n", "data.class_names=n.txt")
    assert "classes 0 and 1 share the name 'crane'" in caplog.text


@pytest.mark.parametrize("names", ["cat\ndog\n", "1 cat\n2 dog\n"])
def test_labels_may_count_from_1(root, names):
    (root / "n.txt").write_text(names)
    keys = refused(root, "a.png 1\nb.png 2\n", "data.class_names=n.txt").rpartition("add: ")[2]
    assert records(read(root, "a.png 1\nb.png 2\n", f"data.class_names=n.txt {keys}"), root) == PETS


@pytest.mark.parametrize(
    ("classes", "names", "expected"),
    [
        (["cat", "dog"], "dog\ncat\n", [1, 0]),
        (["0", "1", "10", "2"], None, [0, 1]),
        (["1", "10", "2", "0"], None, [3, 0]),
        (["001", "000"], None, [1, 0]),
        (["0.0", "0.5", "1.0"], None, [0, 2]),
        (["cat", "dog"], None, [0, 1]),
        (["1", "2"], None, "label '0' is not one of the classes"),
        (["cat", "dog"], "dog\nfox\n", "'fox' is not one of the checkpoint's classes"),
    ],
)
def test_evaluation_matches_labels_to_a_runs_classes_by_name(root, classes, names, expected):
    (root / "t.csv").write_text("a.png 0\nb.png 1\n")
    (root / "n.txt").write_text(names or "")
    config = configured(root, *["data.class_names=n.txt"] * bool(names))
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            config.build_split(classes, "val")
    else:
        assert torch.equal(config.build_split(classes, "val").labels, torch.tensor(expected))
