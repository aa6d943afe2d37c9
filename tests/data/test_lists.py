import csv
import io
import pickle
import tracemalloc
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.test_files import load, paths
from trainer.config.data import ListData
from trainer.data.readers import list_text
from trainer.data.readers.class_names import read_class_names
from trainer.runtime.errors import UserError

FILES = [
    "a.png",
    "my photo, 2.JPG",
    "猫/写真 1.jpeg",
    "d/é;x.webp",
    "it's.png",
    "a.png (copy) 2.png",
    "#7.png",
]
NAMES = ["Boeing 747", "cat", "tench, Tinca tinca", "собака"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("listed")
    for name in (*FILES, "bare name", "b.png"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()
    return root


def read(root, text, encoding="utf-8", **settings):
    (root / "l.txt").write_bytes(text.encode(encoding))
    # There are few files, so lists name them again with other labels.
    usual = {"train_list": "l.txt", "val_list": "l.txt", "conflicts": "keep"}
    return load(ListData, root, **usual | settings)


def refused(root, text, **settings):
    with pytest.raises(UserError) as raised:
        read(root, text, **settings)
    return str(raised.value)


@st.composite
def saved(draw, rows, header):
    """The rows as text and its encoding, in one of the ways that people save them."""
    between = draw(st.sampled_from([" ", "  ", "\t", ",", ", ", ";", "|"]))
    rows = [header] * draw(st.booleans()) + rows
    spell = draw(
        st.sampled_from(
            [str, lambda path: path.replace("/", "\\"), lambda p: unicodedata.normalize("NFD", p)]
        )
    )
    rows = [[spell(path), *rest] for path, *rest in rows]
    quoting = draw(st.sampled_from([None, csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    if quoting is None or len(between) > 1:
        lines = [between.join(map(str, row)) for row in rows]
    else:
        csv.writer(text := io.StringIO(), delimiter=between, quoting=quoting).writerows(rows)
        lines = text.getvalue().splitlines()
    lines = (
        draw(st.sampled_from([[], ["Training set, March 2024", ""], ["# made by a script"], ["sep=;"]]))
        + lines
    )
    padding = st.sampled_from(["", "", " ", "\t", between])
    lines = [
        each for line in lines for each in [line + draw(padding)] + [draw(padding)] * draw(st.booleans())
    ]
    text = draw(st.sampled_from(["\n", "\r\n", "\r"])).join(lines) + draw(
        st.sampled_from(["", "\n", "\r\n\r\n"])
    )
    return text, draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))


@given(st.lists(st.sampled_from(FILES), min_size=4, max_size=8), st.booleans(), st.data())
def test_a_list_means_the_same_however_it_is_saved(root, files, named, data):
    labels = [index % 4 for index in range(len(files))]
    rows = [[path, NAMES[label] if named else label] for path, label in zip(files, labels, strict=True)]
    loaded = read(root, *data.draw(saved(rows, ["file name", "label"])))
    assert (paths(loaded.train), loaded.train.labels.tolist()) == ([str(root / f) for f in files], labels)
    assert loaded.classes == (NAMES if named else list("0123"))


@given(
    st.lists(st.tuples(st.sampled_from(FILES), st.tuples(*[st.integers(0, 1)] * 3)), min_size=1, max_size=5),
    st.booleans(),
    st.data(),
)
def test_a_multi_label_list_means_the_same_however_it_is_saved(root, records, one_cell, data):
    records = [*records, ("b.png", (1, 0, 0))]
    rows = [[path, *([",".join(map(str, hot))] if one_cell else hot)] for path, hot in records]
    header = ["path", "labels"] if one_cell else ["path", "0", "1", "2"]
    loaded = read(root, *data.draw(saved(rows, header)), multilabel=True)
    assert paths(loaded.train) == [str(root / path) for path, _ in records]
    assert loaded.train.labels.tolist() == [list(hot) for _, hot in records]


@given(st.permutations(range(4)), st.booleans(), st.data())
def test_class_names_mean_the_same_however_they_are_saved(root, order, index_first, data):
    step = 1 if index_first else -1
    text, encoding = data.draw(saved([[str(i), NAMES[i]][::step] for i in order], ["id", "name"][::step]))
    (root / "names.txt").write_bytes(text.encode(encoding))
    assert read_class_names(ListData(root="", class_names=str(root / "names.txt")), len(NAMES)) == NAMES


PIECES = st.sampled_from(
    [*FILES, *"\"',;\t \n\n\\#|01-.\0\ufeff", "²", "٣", "cat", "path", "label", "9" * 30, "nan"]
)


@given(st.lists(PIECES, max_size=12), st.booleans(), st.sampled_from([None, ",", " ", "::"]), st.booleans())
def test_any_text_is_read_or_refused_with_its_file(root, pieces, multilabel, delimiter, as_names):
    names = {"class_names": "l.txt"} if as_names else {}
    try:
        loaded = read(root, "".join(pieces), multilabel=multilabel, delimiter=delimiter, **names)
    except UserError as error:
        assert "l.txt" in str(error)
    else:
        assert set(paths(loaded.train)) <= {str(root / name) for name in FILES}


@pytest.mark.parametrize(
    "text",
    [
        ",image,width,label\n0,a.png,9,1\n1,bare name,9,0\n",
        "Label;File\n1;a.png\n0;bare name\n",
        "a.png 1.000e+00\nbare name 0.000e+00\n",
        '"a.png 1"\n"bare name 0"\n',
        "2\na.png 1.0\nbare name\t0.0\n",
    ],
)
def test_what_scripts_and_spreadsheets_write(root, text):
    train = read(root, text).train
    assert (paths(train), train.labels.tolist()) == ([str(root / "a.png"), str(root / "bare name")], [1, 0])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.png 0 17\nb.png 1 4\n", "line 1: label '0 17' is not one whole number or name"),
        ("a.png,cat,train\nb.png,dog,val\n", "line 2: label 'dog,val' is not one whole number or name"),
        ("a.png 0\nb.png 1\na.png cat\n", "line 3: label 'cat' is not a whole number"),
        ("a.png cat\nb.png dog\na.png 1\n", "line 3: label '1' is not one of the classes"),
        ("a.png 0.5\nb.png 1.5\n", "line 1: label '0.5'"),
        (
            "a.png cat\nb.png dog\na.png 0\n" * 2 + "b.png 0,1\n",
            "line 7: label '0,1' is not a whole number; for",
        ),
        ("a.png -1\nb.png 1\n", "line 1: label -1 is out of range"),
        ("gone.png cat\na.png dog\n", "line 1: there is no file 'gone.png'"),
        ("img7 0\na.png 1\n", "line 1: there is no file 'img7'"),
        ("a.png cat\nb.png dog\x1a", "line 2: this line has a Ctrl-Z"),
        ("a.png cat\n\ufeffb.png dog\n", "line 2: this line has a byte-order mark"),
        ("path,label\na.png,cat\npath,label\nb.png,dog\n", "line 3: there is no file 'path'"),
        (
            "a.png 0\n" + "x" * (list_text.MAX_LINE + 1) + "\n",
            "line 2: a line may have 1,000,000 characters",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_ambiguous_or_wrong_is_named_by_line(root, text, expected):
    assert f"l.txt, {expected}" in refused(root, text)


def test_both_lists_are_reported_together_and_briefly(root):
    (root / "v.txt").write_text("a.png 0\na.png 2\n")
    lines = refused(root, "a.png 1\n" + "gone.png 0\n" * 50, val_list="v.txt").splitlines()
    assert lines[10:] == [
        "... and 40 more.",
        f"{root / 'v.txt'}, line 2: label 2 is out of range for 2 classes (0 to 1).",
    ]


def test_a_missing_file_is_found_in_a_folder_that_is_read_whole(root):
    assert refused(root, "a.png 0\nb.png 1\n" * 30 + "gone.png 1\n").endswith(
        "line 61: there is no file 'gone.png' under data.root."
    )


def test_names_keep_their_indices_in_every_split(root):
    (root / "v.txt").write_text("a.png dog\n")
    assert read(root, "a.png dog\nb.png cat\n", val_list="v.txt").val.labels.tolist() == [1]
    (root / "n.txt").write_text("dog\ncat\n")
    loaded = read(root, "a.png dog\nb.png cat\na.png 1\n", class_names="n.txt")
    assert (loaded.classes, loaded.train.labels.tolist()) == (["dog", "cat"], [0, 1, 1])
    config = ListData(root=str(root), val_list="v.txt").with_absolute_paths()
    assert config.build_split(["ant", "bee", "dog"], "val").labels.tolist() == [2]


def test_a_multi_label_header_names_the_classes(root):
    text = "file,sky,sea\na.png,0,1\n"
    assert read(root, text, multilabel=True).classes == ["sky", "sea"]
    (root / "v.txt").write_text("file,sea,sky\na.png,0,1\n")
    assert read(root, text, multilabel=True, val_list="v.txt").val.labels.tolist() == [[1, 0]]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("name\ncat\ndog\n", ["cat", "dog"]),
        ("My pets\n\ncat;\ndog;\n", ["cat", "dog"]),
        ("name,images,id\ndog,9,1\ncat,7,0\n", ["cat", "dog"]),
        ("0.0,cat\n1.0,dog\n", ["cat", "dog"]),
        ("label\nlogo\n", ["label", "logo"]),
        ("Pets of 2024\n\ndog,1\ncat,0\n", ["cat", "dog"]),
        ("# made by a script\ndog 1\ncat 0\n", ["cat", "dog"]),
        ("Class Name (str),Class ID (int),Kind (str)\ndog,1,pet\ncat,0,pet\n", ["cat", "dog"]),
        ("class 0\nclass 1\n", ["class 0", "class 1"]),
        (",\n;\n", [",", ";"]),
        ("[0-10]\n[unknown]\n", ["[0-10]", "[unknown]"]),
        ("1 goldfish\n0 tench, Tinca tinca\n", ["tench, Tinca tinca", "goldfish"]),
        ("tench, Tinca tinca\r\ngoldfish", ["tench, Tinca tinca", "goldfish"]),
    ],
)
def test_headings_and_columns_are_told_from_class_names(root, names, expected):
    (root / "n.txt").write_bytes(names.encode())
    assert read(root, "a.png 0\nb.png 1\n", class_names="n.txt").classes == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("0 tench\n2 shark\n", "line 2: expected a new index"),
        ("yard\nroom 0\nhall 1\n", "'yard' may be a heading or class 0"),
        ("kind,code,legs\ncat,c,4\ndog,d,4\n", "has 3 columns"),
        ("cat\ndog\n\x1a", "line 3: this line has a Ctrl-Z"),
        ("{0: 'cat',\n 1: 'dog'}", "not valid JSON"),
        ('{0: "cat",\n 1: "dog"}', "not valid JSON"),
        ("['cat',\n 'dog']", "not valid JSON"),
        ('{"id2label": {"0": "cat", "1": "dog"}}', "expected a list of names"),
        ('{"0": ["n01", "cat"], "1": ["n02", "dog"]}', "expected a list of names"),
    ],
)
def test_class_names_in_another_form_are_refused(root, names, expected):
    (root / "n.txt").write_text(names)
    assert expected in refused(root, "a.png 0\nb.png 1\n", class_names="n.txt")


def test_a_byte_order_mark_is_no_part_of_a_list_whose_encoding_is_named(root):
    (root / "l.txt").write_text("a.png 0\nb.png 1\n", encoding="utf-8-sig")
    assert len(load(ListData, root, train_list="l.txt", val_list="l.txt", encoding="utf-8").train) == 2


def test_a_first_name_that_may_be_a_heading_is_never_taken_silently(root):
    (root / "n.txt").write_text("name\ncat\ndog\nfox\n")
    assert "n.txt, line 1: 'name' may be a heading" in refused(
        root, "a.png 0\nb.png 1\n", class_names="n.txt"
    )
    (root / "n.txt").write_text("Pets\ncat\ndog\n")
    text, names = "a.png 0\nb.png 1\n", {"class_names": "n.txt"}
    assert refused(root, text, **names).endswith("To start with 'cat', add: data.class_names_skip=1")
    assert read(root, text, **names, class_names_skip=1).classes == ["cat", "dog"]
    for meant in ({"class_names_skip": 0}, {"num_classes": 3}, {"reader_version": 1}):
        assert read(root, text, **names, **meant).classes == ["Pets", "cat", "dog"]


def test_an_index_is_a_few_blocks_of_memory_that_workers_can_share(root):
    (root / "l.txt").write_text("a.png 0\nb.png 1\n" * 10_000)
    (root / "v.txt").write_text("a.png 0\n")
    tracemalloc.start()
    images = load(ListData, root, train_list="l.txt", val_list="v.txt").train
    blocks = sum(line.count for line in tracemalloc.take_snapshot().statistics("filename"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert blocks < len(images) / 10
    assert peak / len(images) < 300e6 / 1.3e6
    assert paths(pickle.loads(pickle.dumps(images))) == paths(images)


def test_the_validation_list_may_have_a_root_of_its_own(root):
    (root / "v.txt").write_text("写真 1.jpeg 1\n", encoding="utf-8")
    val = read(root, "a.png 0\nb.png 1\n", val_list="v.txt", val_root=str(root / "猫")).val
    assert paths(val) == [str(root / "猫/写真 1.jpeg")]
    assert "under data.val_root" in refused(root, "a.png 0\nb.png 1\n", val_root=str(root / "猫"))
