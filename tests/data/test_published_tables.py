"""Tables as tools and people publish them, with the keys that choose their rows and settle their labels."""

import csv
import json

import pytest
import safetensors.torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.test_layouts import advised, as_meant, configured, lay_out, photo, refused
from tests.support import ampclas, as_the_shell_reads, refusal
from trainer.config import mappings

LISTED = "data=list data.train_list=t.csv data.val_list=v.csv"
DECLARED = f"{LISTED} data.columns.path=file data.columns.label=label"
TAGS = f"{DECLARED} data.multilabel=true"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    lay_out(root, ".", count=8)
    return root


def write(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def table(root, labels, header="file label", files=None):
    """Writes a row for each label, or each tuple of cells. The first row is for validation too."""
    cells = [each if isinstance(each, tuple) else (each,) for each in labels]
    rows = [(f"{file}.jpg", *rest) for file, rest in zip(files or range(8), cells, strict=False)]
    write(root / "t.csv", [header.split(), *rows])
    write(root / "v.csv", [header.split(), ("7.jpg", *cells[0])])


def named(images, classes):
    if images.labels.dim() == 1:
        return [classes[each] for each in images.labels]
    return [{classes[each] for each in row.nonzero()[:, 0]} for row in images.labels]


def labels(root, keys):
    data = configured(root, keys).build()
    assert set().union(
        *({each} if isinstance(each, str) else each for each in named(data.train, data.classes))
    ) == set(data.classes)
    return named(data.train, data.classes)


@settings(max_examples=40)
@given(
    st.dictionaries(
        st.text("a猫 1.0,:{}[]'\"\\nul$-", max_size=4).map(str.strip),
        st.sampled_from([None, "null", "a b", "-1"]),
        min_size=1,
    )
)
def test_a_printed_mapping_is_read_back(mapping):
    assert configured("", mappings.as_override("data.label_map", mapping)).label_map == mapping


@pytest.mark.parametrize(
    ("given", "right"),
    [
        ("0 1 -1", "0 1"),
        ("0.0 1.0 -1.0", "0 1"),
        ("cat dog NA ? unknown", "cat dog"),
        ("M F m M", "M F M M"),
        ("sea_lion sea-lion 猫 N/A", "sea_lion sea_lion 猫"),
        ("1 0.5 1.0", "1 0.5 1"),
        ("0 1 (1) 2 1- 3", "0 1 2 3"),
        ("cat dog cat? cat\u200b \N{EM DASH}", "cat dog cat cat"),
    ],
)
def test_markers_and_spellings_become_no_classes_unless_they_are_meant(root, given, right):
    table(root, given.split())
    message = refused(root, DECLARED)
    assert labels(root, f"{DECLARED} {advised(message)}") == right.split()
    for keys in (as_meant(message), "data.reader_version=1"):
        assert labels(root, f"{DECLARED} {keys}") == given.split()


@pytest.mark.parametrize(
    "given",
    [
        "-1 1",
        "-2 -1 0 1",
        "known unknown",
        "none dent missing",
        "A+ A- A",
        "0 1 2 3+",
        "1 1- 2+ 2",
        "(1) (2)",
        "2 3 4a <2 5-9",
        "0.5 7 99",
    ],
)
def test_ordinary_labels_raise_no_doubt(root, given):
    table(root, given.split())
    assert labels(root, DECLARED) == given.split()


@pytest.mark.parametrize(
    ("given", "keys", "right"),
    [
        (["cat", "", "dog"], DECLARED, ["cat", "dog"]),
        (["0", "1", "-1"], LISTED, ["0", "1"]),
        (["0", "1", "999"], LISTED, ["0", "1"]),
        (["crack", "dent", "crack; dent"], DECLARED, [{"crack"}, {"dent"}, {"crack", "dent"}]),
        (["crack dent", "Crack", "crack"], TAGS, [{"crack", "dent"}, {"crack"}, {"crack"}]),
        (["crack", "dent", "unlabelled"], TAGS, [{"crack"}, {"dent"}]),
    ],
)
def test_the_advised_map_mends_blanks_plain_lists_and_tags(root, given, keys, right):
    table(root, given)
    assert labels(root, f"{keys} {advised(refused(root, keys))}") == right


def classes_named_by(root, text, keys=""):
    (root / "names.txt").write_text(text)
    config = configured(root, f"{DECLARED} data.class_names=names.txt {keys}")
    data = config.build()
    assert named(config.build_split(data.classes, "val"), data.classes) == named(data.val, data.classes)
    return data.classes


@pytest.mark.parametrize(
    ("given", "text", "right"),
    [
        ("0 1", "cat,0\ndog,1\nTotal,2", "cat dog"),
        ("0 1", "name\ncat\ndog\nTotal: 2", "cat dog"),
        ("cat dog", "cat\ndog\nTotal", "cat dog"),
        ("0 1 2", "name\nBP\nShell\nTotal", "BP Shell Total"),
        ("1 2", "background\ncat\ndog", "background cat dog"),
        ("1 2", "0 fox\n1 cat\n2 dog", "fox cat dog"),
    ],
)
def test_a_total_below_the_names_is_a_class_only_if_a_label_uses_it(root, given, text, right):
    table(root, given.split())
    assert classes_named_by(root, text) == right.split()


def test_names_that_could_be_shifted_by_one_are_refused(root):
    keys = f"{DECLARED} data.class_names=names.txt"
    table(root, ["0", "1"])
    (root / "names.txt").write_text("cat\ndog\nTotal")
    assert classes_named_by(root, "cat\ndog\nTotal", advised(refused(root, keys))) == ["cat", "dog"]
    table(root, ["1", "2"])
    (root / "names.txt").write_text("cat\ndog\nfox")
    message = refused(root, keys)
    for more, first in (
        (f"{advised(message)} data.class_names_skip=0", "cat"),
        (as_meant(message), "dog"),
        ("data.reader_version=1", "dog"),
    ):
        data = configured(root, f"{keys} {more}").build()
        assert named(data.train, data.classes)[0] == first


def test_a_table_beside_the_images_is_offered_whatever_its_name(tmp_path):
    lay_out(tmp_path, ".", count=4)
    write(tmp_path / "about.csv", [("key", "value"), ("year", "2024")])
    write(tmp_path / "grades.csv", [("photo", "grade"), *((f"{at}.jpg", "ab"[at % 2]) for at in range(4))])
    assert configured(tmp_path, advised(refused(tmp_path))).build().classes == ["a", "b"]


def test_a_columns_case_counts_only_where_it_tells_two_apart(root):
    table(root, ["cat", "dog"], "FILE Label")
    assert labels(root, DECLARED) == ["cat", "dog"]
    table(root, [("x", "cat"), ("y", "dog")], "file LABEL label")
    assert labels(root, DECLARED) == ["cat", "dog"]


def test_a_ditto_mark_is_the_group_above(root):
    table(root, [("cat", "p1"), ("dog", '"'), ("cat", "p2"), ("dog", '"')], "file label lot")
    keys = f"{DECLARED} data.columns.group=lot"
    groups = configured(root, f"{keys} {advised(refused(root, keys))}").build().train.groups
    assert groups.tolist() == [0, 0, 2, 2]


def test_rows_are_chosen_and_labels_merged(root, caplog):
    rows = [("1", "AP", "3.0"), ("2", "pa", "3"), ("", "L", "3"), ("5", "AP", "3"), ("1", "AP", "4")]
    table(root, rows, "file label view site", files=[0, 1, "gone", 3, 4])
    keys = f'{DECLARED} "data.where={{view:[AP,PA],site:3}}"'
    assert labels(root, keys) == ["1", "2", "5"]
    assert labels(root, f'{keys} "data.label_map={{1:mild,2:mild,5:very ill}}"') == [
        "mild",
        "mild",
        "very ill",
    ]
    assert labels(root, f"{keys} data.exclude=1.jpg") == ["1", "5"]
    assert "WARNING" not in caplog.text
    assert "which has 'AP', 'pa', 'L'" in refused(root, f"{DECLARED} data.where={{view:top}}")
    assert "Did you mean 'view'" in refused(root, f"{DECLARED} data.where={{veiw:AP}}")
    table(root, ["crack", "dent"])
    assert "Did you mean 'crack'" in refused(root, f"{DECLARED} data.label_map={{Crack:dent}}")


def test_an_image_with_two_labels_is_refused_or_has_two_tags(root):
    table(root, ["sea lion", "dog", "dog", "cat", "cat"], files=[0, 0, 1, 2, 2])
    for keys in (LISTED, DECLARED):
        message = refused(root, keys)
        assert "line 3: '0.jpg' has another label on line 2" in message
        as_tags = message.partition("gives a tag, set ")[2].partition("\n")[0]
        assert labels(root, f"{keys} {as_tags}") == [{"sea lion", "dog"}, {"dog"}, {"cat"}]
        assert labels(root, f"{keys} {advised(message)} data.val_list=t.csv") == ["dog", "cat", "cat"]
        assert len(labels(root, f"{keys} data.conflicts=keep")) == 5


@pytest.mark.parametrize(
    ("cells", "right", "meant"),
    [
        ("P3 p3 P-03 P4", [0, 0, 0, 1], "data.group_spellings=keep"),
        ("3 3.0 4 5", [0, 0, 1, 2], "data.group_spellings=keep"),
        ("a _ b _", [0, 0, 1, 1], "data.blank_groups=alone"),
        ("_ _ _ _", [0, 1, 2, 3], "data.blank_groups=alone"),
    ],
)
def test_a_column_of_groups_must_be_filled_and_consistent(root, cells, right, meant):
    table(root, list(zip("xyxy", (each.strip("_") for each in cells.split()), strict=True)), "file label lot")

    def groups(more):
        found = configured(root, f"{keys} {more}").build().train.groups
        return [0, 1, 2, 3] if found is None else [sorted(set(found)).index(each) for each in found]

    keys = f"{DECLARED} data.columns.group=lot"
    assert groups(advised(refused(root, keys))) == right
    assert groups(meant) == groups("data.reader_version=1") == [0, 1, 2, 3]


def test_data_without_any_tag_is_refused(root):
    table(root, ["", ""])
    assert "no training image has any tag" in refused(root, TAGS)
    table(root, [("0", "0"), ("0", "")], "file a b")
    assert "no training image has any tag" in refused(root, f'{LISTED} "data.columns.label=[a,b]"')


def test_a_further_column_of_numbers_is_not_taken_for_tags(root):
    (root / "t.csv").write_text("".join(f"{row}.jpg, {row}, {row // 4}\n" for row in range(8)))
    keys = "data=list data.train_list=t.csv data.val_list=t.csv"
    message = refused(root, keys)
    assert "multilabel" not in message
    assert labels(root, f"{keys} {advised(message)}") == list("01234567")


def test_the_folder_that_holds_a_tables_images_is_named(tmp_path):
    lay_out(tmp_path, "scans", count=4)
    write(
        tmp_path / "t.csv",
        [("patient_id", "image_id", "finding"), *((7, row, "ab"[row % 2]) for row in range(4))],
    )
    keys = "data=list data.train_list=t.csv data.columns.path=image_id data.columns.label=finding"
    assert labels(tmp_path, f"{keys} {advised(refused(tmp_path, keys))}") == ["a", "b"]


SERVED = [
    "/data/upload/1/0a1b2c3d-0.jpg",
    "/data/local-files/?d=pets/1.jpg",
    "http://localhost:8080/data/upload/1/2.jpg",
]


@pytest.mark.parametrize(
    ("cells", "right"),
    [
        (["sea lion", "dog", "dog"], ["sea lion", "dog", "dog"]),
        (['[{"choices": ["cat"]}]', '{"choices": ["dog"]}', "dog"], ["cat", "dog", "dog"]),
        (["sea lion", '{"choices": ["dog", "cat"]}', "dog"], [{"sea lion"}, {"cat", "dog"}, {"dog"}]),
    ],
)
def test_label_studios_csv(root, cells, right):
    rows = [(row, 1, cell, "2024-05-01", row, SERVED[row], 2.5) for row, cell in enumerate(cells)]
    write(root / "t.csv", ["annotation_id annotator choice created_at id image lead_time".split(), *rows])
    keys = "data=list data.train_list=t.csv data.val_list=t.csv"
    assert labels(root, f"{keys} {advised(refused(root, keys))}") == right


def test_label_studios_json_and_json_that_holds_no_label(root):
    results = [[{"result": [{"value": {"choices": [name]}}]}] for name in ("cat", "dog")]
    tasks = [
        {"data": {"image": path}, "annotations": each}
        for path, each in zip(SERVED, [*results, []], strict=True)
    ]
    (root / "t.json").write_text(json.dumps(tasks))
    keys = "data=list data.train_list=t.json data.val_list=t.json data.columns.label=annotations"
    assert labels(root, f"{keys} {advised(refused(root, keys))}") == ["cat", "dog"]
    table(root, ['{"x": 3}', '{"x": 4}'])
    assert "is JSON without a list of names" in refused(root, DECLARED)


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl", "_classes.csv"])
def test_a_table_in_each_splits_folder(tmp_path, name):
    for split in ("train", "valid", "test"):
        lay_out(tmp_path, split, count=2)
        if name == "_classes.csv":
            photo(tmp_path / split / "2.jpg")
            text = "filename, cat, dog, Unlabeled\n0.jpg, 1, 0, 0\n1.jpg, 0, 1, 0\n2.jpg, 0, 0, 1\n"
        elif name == "metadata.csv":
            text = "file_name,label\n0.jpg,cat\n1.jpg,dog\n"
        else:
            text = '{"file_name": "0.jpg", "label": "cat"}\n{"file_name": "1.jpg", "label": "dog"}\n'
        (tmp_path / split / name).write_text(text)
    keys, right = advised(refused(tmp_path)), ["cat", "dog"]
    if name == "_classes.csv":
        keys, right = f"{keys} {advised(refused(tmp_path, keys))}", [{"cat"}, {"dog"}]
    from_the_training_folder = f"{keys} data.train_list={name}"
    for config in (configured(tmp_path, keys), configured(tmp_path / "train", from_the_training_folder)):
        data = config.build()
        parts = {"train": data.train, "valid": data.val, "test": config.build_split(data.classes, "test")}
        for split, images in parts.items():
            assert (images.path(0), named(images, data.classes)) == (str(tmp_path / split / "0.jpg"), right)


TINY = ["data.image_size=8", "model.width=2", "train.max_steps=1", "data.val_fraction=0.3"]


def test_a_run_keeps_its_choice_of_rows_and_labels(root, tmp_path):
    rows = [("猫", "a"), ("猫", "a"), ("1.5", "a"), ("", "a"), ("x", "b"), ("NA", "a")]
    table(root, rows, "file label view")
    keys = as_the_shell_reads(f"{DECLARED} data.val_list=null data.where={{view:a}}")
    keys += [f"data.root={root}", 'data.label_map={1.5:dog,"":dog,NA:null}', *TINY]
    run = ampclas("train", tmp_path / "run", *keys)
    assert run.summary["classes"] == ["dog", "猫"]
    assert ampclas("eval", tmp_path / "eval", f"checkpoint={run}").summary["val"] == run.summary["val"]
    resumed = ampclas("train", tmp_path / "more", f"resume={run}", "train.max_steps=2")
    assert (resumed.summary["steps"], resumed.summary["classes"]) == (2, ["dog", "猫"])


def test_an_earlier_releases_run_keeps_classes_that_a_new_run_refuses(root, tmp_path):
    table(root, ["0", "1", "-1"] * 2)
    keys = [*as_the_shell_reads(f"{DECLARED} data.val_list=null"), f"data.root={root}", *TINY]
    assert "'-1' may mean that there is no label" in refusal("train", tmp_path / "new", *keys)
    run = ampclas("train", tmp_path / "run", *keys, "+data.reader_version=1")
    for path in (run.folder / "checkpoints").iterdir():
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["ampclas"])
        del header["config"]["data"]["reader_version"]
        header["format_version"] = 1  # It has no checksums.
        tensors = safetensors.torch.load(path.read_bytes())
        safetensors.torch.save_file(tensors, path, {"ampclas": json.dumps(header)})
    assert ampclas("eval", tmp_path / "eval", f"checkpoint={run}").summary["val"] == run.summary["val"]
    resumed = ampclas("train", run.folder, *keys, "train.max_steps=2", "resume=auto")
    assert (resumed.summary["steps"], resumed.summary["classes"]) == (2, ["-1", "0", "1"])


@pytest.mark.parametrize(
    "text",
    ["- cat\n- dog", "0: cat\n1: dog", "path: .\nnc: 2\nnames: [cat, dog]", "names:\n  1: dog\n  0: cat"],
)
def test_class_names_in_yaml(root, text):
    table(root, ["0", "1"])
    (root / "names.yaml").write_text(text)
    assert configured(root, f"{DECLARED} data.class_names=names.yaml").build().classes == ["cat", "dog"]
