"""The demo reads users' files as they are really saved, or says what is wrong with them."""

import importlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

ROWS = np.array([[1.5, -2, 3e-4], [4, 5, 6], [7, 8, 1234.5]])
LABELS = ["007", "NA", "café, 2"]
CLEAN = 'a,b,c,kind\n1.5,-2,3e-4,007\n4,5,6,NA\n7,8,1234.5,"café, 2"\n'


@pytest.fixture
def user_files(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "examples")
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("user_files")


@pytest.mark.parametrize(
    ("source", "save"),
    [
        ("x.npy", lambda: np.save("x.npy", ROWS)),
        ("x.npz", lambda: np.savez_compressed("x.npz", ROWS)),
        ("x.npz:rows", lambda: np.savez("x.npz", labels=LABELS, rows=ROWS)),
        ("x.pt", lambda: torch.save(torch.tensor(ROWS, requires_grad=True), "x.pt")),
        ("x.pt:rows", lambda: torch.save({"step": 3, "rows": torch.tensor(ROWS)}, "x.pt")),
        ("x.csv", lambda: np.savetxt("x.csv", ROWS, delimiter=",")),
        ("x.csv", lambda: pd.DataFrame(ROWS).to_csv("x.csv")),
        (
            "x.csv",
            lambda: pd.DataFrame(ROWS).reset_index().to_csv("x.csv", index_label="Unnamed: 0"),
        ),
        ("x.CSV", lambda: pd.DataFrame(ROWS, columns=list("abc")).to_csv("x.CSV", index=False)),
    ],
)
def test_each_kind_of_file_gives_its_rows(user_files, source, save):
    save()
    np.testing.assert_array_equal(user_files.read_rows(source)[0], ROWS)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n") + ",,,,,\n\n",
        "\n" + CLEAN.replace("4,5,6,", '"4", 5 ,"6",').rstrip(),
    ],
    ids=["clean", "excel", "old-mac", "empty-cells", "quotes-and-spaces"],
)
def test_a_spreadsheet_s_csv_equals_a_clean_one(user_files, text):
    Path("x.csv").write_bytes(text.encode())
    rows, labels = user_files.read_rows("x.csv", "kind")
    np.testing.assert_array_equal(rows, ROWS)
    assert labels.tolist() == LABELS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"a;b;kind\n1,5;2;x\n", "semicolons or tabs"),
        (b"a\tb\tkind\n1.5\t2\tx\n", "semicolons or tabs"),
        (b"My survey\n" + CLEAN.encode(), "Remove any title"),
        (CLEAN.replace("1234.5", '"1,234.5"').encode(), "line 4 has '1,234.5' in column 'c'"),
        (CLEAN.replace("4,5,6", "4,,6").encode(), "line 3 has a missing value in column 'b'"),
        (CLEAN.replace("kind", "class").encode(), "one of the columns"),
        (b"", "empty"),
    ],
)
def test_other_csv_files_get_their_cause_named(user_files, content, cause):
    Path("x.csv").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        user_files.read_rows("x.csv", "kind")


@pytest.mark.parametrize("header", ["", "kind\n"])
def test_labels_stay_text(user_files, header):
    Path("labels.csv").write_text(f'{header}007\nNA\n"café, 2"\n', encoding="utf-8")
    assert user_files.read_labels("labels.csv", 3).tolist() == LABELS


def test_a_missing_label_moves_no_other(user_files):
    pd.Series(["a", None, "c", None], name="kind").to_csv("numbered.csv")
    pd.Series(["a", None, "c", None], name="kind").to_csv("plain.csv", index=False)
    Path("typed.csv").write_text("kind\na\n\nc\nd\n\n")
    for name, last in (("numbered.csv", ""), ("plain.csv", ""), ("typed.csv", "d")):
        assert user_files.read_labels(name, 4).tolist() == ["a", "", "c", last]


@pytest.mark.parametrize("names", [[0, 1, 2], [400, 410, 420]])
def test_a_line_that_may_be_names_or_numbers_is_asked_about(user_files, names):
    frame = pd.DataFrame(ROWS, columns=names)
    frame.to_csv("x.csv", index=False)
    with pytest.raises(ValueError, match="--header, --no-header"):
        user_files.read_rows("x.csv")
    np.testing.assert_array_equal(user_files.read_rows("x.csv", header=True)[0], ROWS)
    np.testing.assert_array_equal(user_files.read_rows("x.csv", header=False)[0], [names, *ROWS])
    frame.assign(kind=["a;1", "b;2", "c;3"]).to_csv("x.csv", index=False)
    np.testing.assert_array_equal(user_files.read_rows("x.csv", "kind")[0], ROWS)


def test_only_many_distinct_numbers_are_measurements(user_files):
    prices = np.array([f"{i}.50" for i in range(30)] + ["NA"], dtype=object)
    np.testing.assert_array_equal(
        user_files.as_measurements(prices), [*np.arange(30) + 0.5, np.nan]
    )
    assert user_files.as_measurements(prices[:5]).tolist() == prices[:5].tolist()


def test_a_file_of_several_arrays_names_them(user_files):
    np.savez("x.npz", labels=LABELS, rows=ROWS)
    with pytest.raises(ValueError, match=r"holds \['labels', 'rows'\]\. Choose one"):
        user_files.read_rows("x.npz")


def test_a_pickled_object_is_not_run(user_files):
    torch.save(torch.nn.Linear(2, 2), "x.pt")
    with pytest.raises(ValueError, match="holds more than arrays"):
        user_files.read_rows("x.pt")
