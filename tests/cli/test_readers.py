import gzip

import numpy as np
import pandas as pd
import pytest

from pyro_crl._cli.readers import expanded, read_environments, read_file, read_long

TABLE = pd.DataFrame({"a": [1.5, -2.25, 3.0], "b, c": [4, 5, 6]})


@pytest.mark.parametrize(
    ("text", "decimal"),
    [
        ('a,"b, c"\n1.5,4\n-2.25,5\n3,6\n', "."),
        ('\ufeffa,"b, c"\r\n1.5,4\r\n-2.25,5\r\n3,6', "."),
        ("a;b, c\n1.5;4\n-2.25;5\n3;6\n", "."),
        ("a;b, c\n1,5;4\n-2,25;5\n3;6\n", ","),
        ("a\tb, c\n1.5\t4\n-2.25\t5\n3\t6\n", "."),
        ('a,"b, c"\n"1,5",4\n"-2,25",5\n3,6\n', ","),
        (' a , "b, c"\n 1.5 , 4\n-2.25, 5\n3, 6\n', "."),
        ('a,"b, c",,\n1.5,4,,\n,,,\n\n-2.25,5,,\n3,6,,\n,,,\n', "."),
        ('a,"b, c"\n1.5,4,\n-2.25,5,\n3,6,\n', "."),
    ],
)
def test_a_csv_gives_the_same_table_however_it_is_saved(text, decimal, tmp_path):
    (tmp_path / "t.csv").write_bytes(text.encode())
    pd.testing.assert_frame_equal(read_file(tmp_path / "t.csv", decimal), TABLE, check_dtype=False)


@pytest.mark.parametrize("header", [',a,"b, c"', '"","a","b, c"', '"a","b, c"', 'Unnamed: 0,a,"b, c"'])
def test_an_unnamed_first_column_is_the_index(header, tmp_path):
    (tmp_path / "t.csv").write_text(f"{header}\n007,1.5,4\n8,-2.25,5\nNA,3,6\n")
    pd.testing.assert_frame_equal(read_file(tmp_path / "t.csv", "."), TABLE.set_axis(["007", "8", "NA"]))


@pytest.mark.parametrize(
    ("name", "content", "decimal", "message"),
    [
        ("t.csv", b"a;b\n1,5;2,5\n", ".", "'1,5'.*pass --decimal"),
        ("t.csv", b"a;b\n1.5;2.5\n", ",", "'1.5'.*leave out --decimal"),
        ("t.csv", b"Run 12\na,b,c\n1,2,3\n", ".", "first line is 'Run 12'"),
        ("t.csv", b"Run 12,May,,\na,b,c,d\n1,2,3,4\n", ".", "no name for columns 3, 4.*title"),
        ("t.csv", b"1.5,2.5\n3.5,4.5\n", ".", "names of its columns"),
        ("t.csv", b"sep=;\na;b\n1;2\n", ".", "first line is 'sep=;'"),
        ("t.csv", b"a,b\n1.5,2.5,3.5\n", ".", "names 2 columns"),
        ("t.csv", b"a,b\n1,5,2\n1,7,3\n", ".", "names 2 columns"),
        ("t.csv", b"", ".", "names of its columns"),
        ("t.csv", b"a,b\n1,5,2,5\n", ".", "names 2 columns"),
        ("t.csv", b"a,b\n1,2\n1,2,3\n", ".", "line 3"),
        ("t.csv", "a,\xb5\n1,2\n".encode("cp1252"), ".", "not UTF-8"),
        ("t.parquet", b"a,b\n1,2\n", ".", "t.parquet.*can't be read"),
        ("t.h5ad", b"a,b\n1,2\n", ".", "t.h5ad.*can't be read"),
        ("t.xlsx", b"", ".", "t.xlsx.*can't be read"),
        ("t.csv.gz", gzip.compress(b"a,b\n1,2\n" * 9, mtime=0)[:-12], ".", "t.csv.gz.*can't be read"),
        ("t.ods", b"", ".", "unknown kind"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(name, content, decimal, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_file(tmp_path / name, decimal)


@pytest.mark.parametrize(
    ("text", "columns", "rows"),
    [
        ("a (x;y),b\n1,2\n", ["a (x;y)", "b"], 1),
        ("400.5,410.5,420.5,430.5\n1,2,3,4\n", ["400.5", "410.5", "420.5", "430.5"], 1),
        ("0,1\n1,2\n", ["0", "1"], 1),
        (",Unnamed: 0,a,b\n0,7,1,2\n", ["a", "b"], 1),
        ("a,b\n1,2\nNA,NA\n,\n", ["a", "b"], 2),
    ],
)
def test_odd_headers_are_kept_and_so_are_rows_of_missing_values(text, columns, rows, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    table = read_file(tmp_path / "t.csv", ".")
    assert table.columns.tolist() == columns and len(table) == rows


def test_labels_are_text_in_every_format(tmp_path):
    (tmp_path / "t.csv").write_text("x,dose\n1,007\n2,NA\n3,None \n4,\n")
    assert read_long([tmp_path / "t.csv"], "dose", ".").dose.fillna("?").tolist() == [
        "007",
        "NA",
        "None",
        "?",
    ]

    pd.DataFrame({"x": [1.0, 2.0], "dose": [0, 10]}).to_parquet(tmp_path / "t.parquet")
    assert read_long([tmp_path / "t.parquet"], "dose", ".").dose.tolist() == ["0", "10"]

    pd.DataFrame({"x": [1.0, 2.0, 3.0], "dose": [0, "NA", 0.5]}).to_excel(tmp_path / "t.xlsx", index=False)
    assert read_long([tmp_path / "t.xlsx"], "dose", None).dose.tolist() == ["0", "NA", "0.5"]

    anndata = pytest.importorskip("anndata")
    obs = pd.DataFrame({"dose": pd.Categorical([0, 10])}, index=["p", "q"])
    anndata.AnnData(np.eye(2), obs).write_h5ad(tmp_path / "t.h5ad")
    assert read_long([tmp_path / "t.h5ad"], "dose", ".").obs.dose.tolist() == ["0", "10"]


def test_two_files_may_not_name_one_environment(tmp_path):
    with pytest.raises(ValueError, match="one environment twice"):
        read_environments([tmp_path / "a.csv", tmp_path / "a.parquet"], ".")


def test_a_folder_is_named_as_one(tmp_path):
    with pytest.raises(ValueError, match=r"is a folder.*\*\.csv"):
        read_environments([tmp_path], ".")


def test_a_pattern_is_expanded_unless_it_is_a_files_name(tmp_path):
    for name in ("b.csv", "a.csv", "c.txt", "[c].txt"):
        (tmp_path / name).touch()
    found = expanded([tmp_path / name for name in ("*.csv", "[c].txt", "*.tsv")])
    assert [path.name for path in found] == ["a.csv", "b.csv", "[c].txt", "*.tsv"]


def test_compressed_files_and_workbooks_are_named_by_their_stems(tmp_path):
    TABLE.to_csv(tmp_path / "dose 0.5.CSV.GZ", index=False, compression="gzip")
    TABLE.rename(columns=str.upper).to_csv(tmp_path / "heat.tsv.gz", sep="\t", index=False)
    with pd.ExcelWriter(tmp_path / "drug.xlsx") as book:
        pd.DataFrame({"setting": ["gain"], "value": [3]}).to_excel(book, sheet_name="notes", index=False)
        TABLE.to_excel(book, index=False, startrow=2, startcol=1)
    tables = read_environments(
        [tmp_path / name for name in ("dose 0.5.CSV.GZ", "heat.tsv.gz", "drug.xlsx")], None
    )
    assert list(tables) == ["dose 0.5", "heat", "drug"]
    for table in [*tables.values(), read_file(tmp_path / "drug.xlsx", ",")]:
        pd.testing.assert_frame_equal(table, TABLE, check_dtype=False)


def test_a_workbook_with_two_tables_is_refused(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        for name in ("May", "June"):
            TABLE.to_excel(book, sheet_name=name, index=False)
    with pytest.raises(ValueError, match="sheets 'May', 'June'"):
        read_file(tmp_path / "t.xlsx", None)


def test_a_file_with_only_a_header_says_so(tmp_path):
    (tmp_path / "t.csv").write_text("condition,a,b\n\n")
    with pytest.raises(ValueError, match="t.csv.*names of its columns, and no rows"):
        read_long([tmp_path / "t.csv"], "condition", None)
