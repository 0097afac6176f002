"""Files as spreadsheets, instruments and R write them: each gives the right table, or a message."""

import io

import numpy as np
import pandas as pd
import pytest

from pyro_crl._cli.delimited import read_delimited
from pyro_crl._cli.readers import read_file


def read(text, decimal=None, env_column=None, columns=None):
    return read_delimited(io.StringIO(text), decimal, env_column, columns)


@pytest.mark.parametrize(
    ("text", "decimal"),
    [
        ("a;b\n950;0,5\n1.200;-2\n4.866.000;3\n", ","),
        ("a;b\n950;0,5\n1 200;−2\n4\u202f866\u202f000;3\n", ","),
        ("a;b\n950;0.5\n1'200;-2\n4'866'000;3\n", None),
        ('a,b\n950,0.5\n"1,200",-2\n"4,866,000",3\n', None),
        ('a,b\n950,.5\n"1,200.00",-2\n"4,866,000.00",+3\n', "."),
        ("a,b\n9.5E+02,0.5\n1200,-2\na,b\n4866000,3\n", None),
        ('"a","b"\n950,0.5\n\n\ufeff"a","b"\n1200,-2\n4866000,3\n', None),
        ("a;b\n950;0,5\na;b\n1200;-2\n4866000;3\n", ","),
        ('"a"\t"b"\n"1"\t950\t0.5\n"a"\t"b"\n"2"\t1200\t-2\n"1"\t4866000\t3\n', None),
        ('"";"a";"b"\n"1";950;0,5\n"2";1200;-2\n"";"a";"b"\n"3";4866000;3\n', ","),
        ("\n,,\n,a,b\n,950,0.5\n, ,\t\n,1200,-2\n,4866000,3\n", None),
        ("a,Unnamed: 1,b\n950,,0.5\n1200,,-2\n4866000,,3\n", None),
    ],
)
def test_the_numbers_are_read_however_they_are_written(text, decimal):
    table = read(text, decimal)
    assert table.to_dict("list") == {"a": [950, 1200, 4866000], "b": [0.5, -2, 3]}
    assert len(table.select_dtypes("number").columns) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a,b,note\n1,2,ok\n3,4,"\n5,6,\n7,8,"\n9,1,\n', "quotes on line 3 and line 5.*ditto"),
        ('note;a;b\n";1;2\n";3;4\nok;5;6\n', "quotes on line 2 and line 3"),
        ('a,b,note\n1,2,"two\nlines"\n3,4,"open\n5,6,3.5"\n', "quotes on line 4 and line 5"),
        ('a,b,"note\n1,2,\n3,4,5"\n6,7,\n', "quotes on line 1 and line 3"),
        ('a,b,note\n1,2,ok\n3,4,"\n5,6,\n', "quote on line 3 is never closed"),
        ("a;b;c\n950;1.200;4.866\n", "'b' has values such as '1.200'.*thousands.*--decimal"),
        ("a;sample\n950;0.1\n" + "1.200;0.2\n" * 11, "'a' has values such as '1.200'"),
        ('a,b,note,by\n1,2,"\n3,4,"\n5,6,\n', "quotes on line 2 and line 3"),
        (',a,b\n"38,048.12",3,4\n', "column 1 has no name"),
        ("a;b\n1,5;2;3\n2,5;3;4\n", "names 2 columns, and line 2 has more"),
        ("a,b\n1,2,note\n3,4\n", "names 2 columns, and line 2 has more"),
        ("a,b,c\nmV,1,s\n1.5,2,3\n3,4,5\n", "line 2 has text"),
        ("a\tb\n1.950\t-1.200\n", "'a' has values such as '1.950'"),
        ("a,b\n" + "950,1\n" * 2000 + "1.200,2\n", "'a' has values such as '1.200'"),
        ("a;b\n950;1.200.000\n1.200;4.866\n", "'b' has values such as '1.200.000'.*--decimal"),
        ("a;b\n950;1,5\n1.200;2\n", "'b' has values such as '1,5'"),
        ('a,b\n950,"1,200"\n', "'b' has values such as '1,200'.*--decimal=."),
        (",a,b\n0,1,2\n0.25,3,4\n", "column 1 has no name.*'0.25' on line 3.*--columns"),
        (";a;b\n0,25;3;4\n", "column 1 has no name.*'0,25' on line 2"),
        (",a,b\n1e-3,3,4\n", "column 1 has no name"),
        (",a,b\n-4,3,4\n7,1,2\n", "column 1 has no name.*'-4'"),
        (",a,b\n52,3,4\n17,1,2\n52,0,1\n9,1,1\n", "column 1 has no name"),
        (",,a,b\n0,1.5,3,4\n", "column 2 has no name"),
        ("Run 4,2026-01-01\na,b\n1.5,2\n3,4\n", "line 2 has text.*title"),
        ("Run 4,2026-01-01\na,b,c\n1.5,2,3\n3,4,5\n", "line 2 has text.*title"),
        ("Run 4,2026-01-01\nGain,high\n\na,b,c,d\n1.5,2,3,4\n3,4,5,6\n", "line 2 has text.*title"),
        ("Run 4,2026-01-01\n400,410,420,430\n1.5,2,3,4\n", "names 2 columns, and line 2 has more.*title"),
        ("Gain,3\n" * 30 + "a,b,c\n1,2,3\n", "names 2 columns, and line 31 has more.*title"),
        ("a,b\nmV,mA\n1.5,2\n3,4\n", r"line 2 has text \('mV', 'mA'\)"),
        ("a,b\n1.5,2\nb,a\n3,4\n", "line 3 has text"),
        ("a,b\n1.5,2\n3,4\n\nExported by Reader 2\n", "line 5 has text"),
        (",".join(["x"] * 100_001) + "\n1\n", "100,001 columns.*columns="),
    ],
    ids=lambda value: value[:40],
)
def test_a_doubtful_file_is_refused_by_its_line_or_column(text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_rows_inside_quotes_are_refused_though_their_column_is_not_chosen(tmp_path):
    for first, message in (2, "first lines"), (100, "line 101 and line 20001"):
        notes = np.where(np.isin(np.arange(1, 20_010), [first, 20_000]), '"', "")
        (tmp_path / "t.csv").write_text("a,b,note\n" + "".join(f"1.25,2.5,{note}\n" for note in notes))
        with pytest.raises(ValueError, match=f"{message}.*ditto"):
            read_file(tmp_path / "t.csv", None, columns=["a", "b"])


@pytest.mark.parametrize(
    ("text", "arguments", "expected"),
    [
        ("a;b\n950;1.200\n", {"decimal": "."}, [950, 1.2]),
        ("a;b\n950;1.200\n", {"decimal": ","}, [950, 1200]),
        ("a;b\n0.950;1.200\n", {}, [0.95, 1.2]),
        ("a;b\n9.5;1.200\n", {}, [9.5, 1.2]),
        ("a,b\n950,1.200\n", {}, [950, 1.2]),
        (",a,b\n0.25,3,4\n", {"columns": ["a", "b"]}, [3, 4]),
        ('a,b,well\n3,4,"1,2"\n', {"columns": ["a", "b"]}, [3, 4]),
        ('a,b,note\n3,4,"cloudy, warm,\nand late"\n', {}, [3, 4]),
        ('a,b,note\n3,4,5" disk\n', {}, [3, 4]),
        ("A,B,Dose\n3,4,NA\n", {"columns": ["a", "b"], "env_column": "dose"}, [3, 4]),
        ("a,A,b\n3,5,4\n", {"columns": ["a", "b"]}, [3, 4]),
    ],
)
def test_a_file_that_is_plain_or_declared_right_is_read(text, arguments, expected):
    assert read(text, **arguments)[["a", "b"]].to_numpy().tolist() == [expected]


@pytest.mark.parametrize("separator", ",;\t")
def test_names_may_hold_line_breaks(separator, tmp_path):
    table = pd.DataFrame({"flux\n(a; b)": [1.5, 2.0], "heat\n(c, d)": [3, 4]})
    (tmp_path / "t.csv").write_bytes(table.to_csv(sep=separator, index=False).replace("\n", "\r\n").encode())
    pd.testing.assert_frame_equal(read_file(tmp_path / "t.csv", None), table)


def test_an_index_may_start_again_or_be_shuffled_within_each_environment(rng):
    table = pd.concat(pd.DataFrame({"a": rng.normal(size=30), "dose": dose}) for dose in ("NA", "null"))
    for given, env_column in (table, None), (table.sample(frac=1, random_state=0), "dose"):
        assert read(given.to_csv(), env_column=env_column).index.tolist() == list(map(str, given.index))


def test_a_header_of_numbers_is_skipped_where_it_is_repeated_but_a_row_of_counts_is_not():
    assert read("0,1\n0.5,2.5\n0,1\n3.5,4.5\n").to_numpy().tolist() == [[0.5, 2.5], [3.5, 4.5]]
    assert read("id,450,520\np,0.5,2\nid,450,520\nq,3.5,4\n").id.tolist() == ["p", "q"]
    assert len(read("0,1\n0,2\n0,1\n3,1\n")) == 3


def test_whole_measurements_without_a_name_are_no_index(rng):
    table = pd.DataFrame(rng.normal(size=(200, 2)), rng.normal(5e5, 1e5, 200).astype(int), ["a", "b"])
    with pytest.raises(ValueError, match="column 1 has no name"):
        read(table.to_csv())
    with pytest.raises(ValueError, match="names 2 columns, and line 2 has more"):
        read(table.to_csv(index_label=False), columns=["a", "b"])
    assert read(table.set_axis(rng.choice(10**6, 200, replace=False)).to_csv()).shape == (200, 2)


def test_a_lone_odd_cell_is_the_only_text_in_its_column():
    assert read("a;b\n1,5;2\n<0,1;3\n2,5;NA\n", ",").fillna(0).to_dict("list") == {
        "a": [1.5, "<0,1", 2.5],
        "b": [2, 3, 0],
    }
