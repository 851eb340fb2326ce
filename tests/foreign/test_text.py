"""CSV and JSON Lines as people really save them."""

import csv
import io
import json
import math
import warnings
from datetime import date, datetime, timezone

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import archiver
from archiver import foreign

CLEAN = """\
id,name,zip,price,day
1,Zoë,01234,1.5,2024-01-31
2,"Ann, ""Jo""
Lee",20095,1234.25,2024-02-01
3,,00501,-0.75,
"""
ROWS = [
    {"id": 1, "name": "Zoë", "zip": "01234", "price": 1.5, "day": date(2024, 1, 31)},
    {"id": 2, "name": 'Ann, "Jo"\nLee', "zip": "20095", "price": 1234.25, "day": date(2024, 2, 1)},
    {"id": 3, "name": None, "zip": "00501", "price": -0.75, "day": None},
]


def written(delimiter=",", change=lambda rows: rows, **options):
    options = {"delimiter": delimiter, "lineterminator": "\n", **options}
    csv.writer(text := io.StringIO(), **options).writerows(
        change([*csv.reader(io.StringIO(CLEAN))])
    )
    return text.getvalue()


GERMAN = written(";").replace("1234.25", "1234,25").replace(".", ",").replace(";1234,", ";1.234,")


@pytest.fixture
def read(tmp_path):
    """Return a file's table, and keep its notes in `read.notes`."""

    def read(content, name="x.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            table = foreign.read(tmp_path / name, **options)
        read.notes = " ".join(str(each.message) for each in caught)
        return table

    return read


SAVED = {
    "clean": (CLEAN, ""),
    "semicolons and decimal commas": (GERMAN, ""),
    "tabs": (written("\t"), ""),
    "bars": (written("|"), ""),
    "all quoted": (written(quoting=csv.QUOTE_ALL), ""),
    "a space after each comma": (written("\1", quoting=csv.QUOTE_ALL).replace("\1", ", "), ""),
    "Excel's hint": ("sep=;\n" + GERMAN, ""),
    "BOM": (CLEAN.encode("utf-8-sig"), ""),
    "UTF-16": (written("\t").encode("utf-16"), ""),
    "UTF-16 with no BOM": (CLEAN.encode("utf-16-be"), ""),
    "Windows-1252": (CLEAN.encode("cp1252"), "Windows-1252"),
    "CRLF": (written(lineterminator="\r\n"), ""),
    "CR": (written(lineterminator="\r", quoting=csv.QUOTE_ALL), ""),
    "no last line break": (CLEAN.rstrip(), ""),
    "empty lines": ("\n" + CLEAN.replace("\n3", "\n\n3") + "\n\n", ""),
    "blank rows": (CLEAN.replace("\n3", "\n,,,,\n  \n3"), "2 blank rows"),
    "a title": ("Prices, 2024\nfor Zoë\n\n" + CLEAN, "2 lines above the header"),
    "a title in a sheet": ("\ufeffPrices;;;;\nAs of;2024;;;\n;;;;\n" + GERMAN, "'Prices;;;;'"),
    "an empty last column": (written(change=lambda rows: [[*row, ""] for row in rows]), ""),
    "a comma after each row": (written(change=lambda r: r[:1] + [[*x, ""] for x in r[1:]]), ""),
    "thousands": (CLEAN.replace("1234.25", '"1,234.25"').replace("-0.", "−0."), ""),
    "day first": (CLEAN.replace("2024-01-31", "31.01.2024").replace("2024-02-01", "1.2.2024"), ""),
    "month first": (CLEAN.replace("2024-01-31", "1/31/2024").replace("2024-02-01", "2/1/2024"), ""),
    "names": (CLEAN.replace("2024-01-31", "31 Jan 2024").replace("2024-02-01", "1-FEB-2024"), ""),
}


@pytest.mark.parametrize(("content", "note"), SAVED.values(), ids=SAVED)
def test_each_way_of_saving_gives_the_same_table(read, content, note):
    assert repr(read(content).to_pylist()) == repr(ROWS)
    assert note in read.notes and bool(note) == bool(read.notes)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["007", "12"], None),
        (["+4915112345678", "+15551234567"], None),
        (["12345678901234567890123", "1"], None),
        (["9007199254740993", "0.5"], None),
        (["9007199254740993", "+1"], [9007199254740993, 1]),
        (["01/02/2024", "03/04/2024"], None),
        (["2024-02-30", "2024-02-01"], None),
        (["192.168.100.200", "172.217.100.101"], None),
        (["NA", "DE"], None),
        (["NA", " 2 "], [None, 2]),
        (["1.234", "2.500"], [1.234, 2.5]),
        (["1,234,567", "12"], [1234567, 12]),
        (["1e3", "-inf", ".5"], [1000.0, -math.inf, 0.5]),
        (["TRUE", "false"], [True, False]),
        (["2024-01-02 03:04", "2024-01-03"], [datetime(2024, 1, 2, 3, 4), datetime(2024, 1, 3)]),
        (["2024-01-02T03:00:00+01:00"], [datetime(2024, 1, 2, 2, tzinfo=timezone.utc)]),
    ],
    ids=str,
)
def test_a_column_gets_a_type_only_if_nothing_is_lost(read, cells, values):
    found = read("key,value\n" + "".join(f'k,"{cell}"\n' for cell in cells))["value"].to_pylist()

    assert found == (values or cells) and [*map(type, found)] == [*map(type, values or cells)]


def test_a_type_may_change_late_in_the_file(read):
    table = read("a,b,c\n" + "100,200,\n" * 300_000 + "0.5,none given,3\n")

    assert [str(kind) for kind in table.schema.types] == ["double", "string", "int64"]
    assert table.num_rows == 300_001 and table["b"][0].as_py() == "200"
    assert "'b' stays text, because it holds 'none given'" in read.notes


def test_other_columns_settle_a_decimal_mark(read):
    assert read("a;b\n1.250;2,5\n").to_pylist() == [{"a": 1250, "b": 2.5}]
    assert read("a;b\n1.250;2.5\n").to_pylist() == [{"a": 1.25, "b": 2.5}]


@pytest.mark.parametrize(
    ("content", "argument", "options", "rows"),
    [
        ("a;b\nx;1,250\n", "decimal=','", {"decimal": ","}, [("x", 1.25)]),
        ('a,b\nx,"1,250"\n', "text=", {"text": ["b"]}, [("x", "1,250")]),
        ("a,b;c\nx,y;z\n", "delimiter=", {"delimiter": ";"}, [("x,y", "z")]),
        ("1,x\n2,y\n", "header=0", {"header": 0}, [(1, "x"), (2, "y")]),
        ("Doses\nname,0.5\nx,1\n", "header=", {"header": 2}, [("x", 1)]),
        ("a,b\n1,2\n3\n4,5\n", "line 3.*pad=True", {"pad": True}, [(1, 2), (3, None), (4, 5)]),
        ("a,b,c\n1,2\n3,4\n", "line 2.*pad=True", {"pad": True}, [(1, 2, None), (3, 4, None)]),
        (
            "a,b\né,é\n".encode() + b"\xe9,x\n",
            "encoding=",
            {"encoding": "latin-1"},
            [("Ã©", "Ã©"), ("é", "x")],
        ),
    ],
)
def test_an_ambiguous_file_names_the_argument_that_settles_it(
    read, content, argument, options, rows
):
    with pytest.raises(archiver.ArchiveError, match=argument):
        read(content)

    assert [tuple(row.values()) for row in read(content, **options).to_pylist()] == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n3,4\n5,6,7\n", "line 4 has 3 cells"),
        ('a,b\n1,"x\n2,y\n3,z\n', "line 2 has a quote"),
        ('a,b\n1,"x\n2,"y\n3,z\n', "line 2 has a quote"),
        ("\n\n", "no rows"),
    ],
)
def test_no_row_is_dropped_silently(read, content, message):
    with pytest.raises(archiver.ArchiveError, match=message):
        read(content)


def test_odd_headers(read):
    assert read("PK,a,a,\n1,2,3,4\n").column_names == ["PK", "a", "a_2", "column_4"]
    assert read(",a\n0,x\n").column_names == ["column_1", "a"]
    assert read("land,2020,2021\nDE,1,2\n").column_names == ["land", "2020", "2021"]
    assert read("a,b\n").shape == (0, 2)
    assert (
        read("name\nAnn\n\nBo\n")["name"].to_pylist() == ["Ann", "Bo"] and "1 blank" in read.notes
    )


CELLS = st.text(',;\t|"\r\n xé', max_size=6).map("x{}".format)


@settings(max_examples=100)
@given(
    st.lists(st.tuples(CELLS, st.integers(-(2**63), 2**63 - 1), CELLS), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
)
def test_whatever_a_csv_writer_wrote_comes_back(tmp_path_factory, rows, delimiter, end):
    if end == "\n":  # Python's writer quotes only the line ends that it uses itself.
        rows = [(a.replace("\r", ""), b, c.replace("\r", "")) for a, b, c in rows]
    file = tmp_path_factory.getbasetemp() / "any.csv"
    with open(file, "w", encoding="utf-8", newline="") as text:
        csv.writer(text, delimiter=delimiter, lineterminator=end).writerows(
            [("a", "b", "c"), *rows]
        )

    assert [tuple(row.values()) for row in foreign.read(file).to_pylist()] == rows


RECORDS = [
    {"id": 2**62 + 1, "day": "2024-01-31", "at": {"x": 1.5, "y": None}, "tags": []},
    {"id": 2, "day": None, "at": {"x": 2.0, "y": "é"}, "tags": ["a"]},
]
LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        LINES.encode("utf-16"),
        json.dumps(RECORDS, indent=1),
    ],
)
def test_json_lines_keep_their_values(read, content):
    assert read(content, "x.jsonl").to_pylist() == RECORDS


def test_json_types_may_change_late_in_the_file(read):
    table = read('{"a": 1, "b": 1}\n' * 80_000 + '{"a": 0.5, "b": "1", "c": true}', "x.jsonl")

    assert table.slice(79_999).to_pylist() == [
        {"a": 1.0, "b": "1", "c": None},
        {"a": 0.5, "b": '"1"', "c": True},
    ]
    assert "'b' is kept as JSON text" in read.notes


@pytest.mark.parametrize("line", ["{'a': 2}", "[2]", '{"a": 2'])
def test_a_bad_json_line_is_named(read, line):
    with pytest.raises(archiver.ArchiveError, match="line 3 is not a JSON object"):
        read(f'{{"a": 1}}\n\n{line}\n', "x.jsonl")


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ('a,b\n1,"x"\n2,"cut, sh', 3),
        ('a,b\n1,5"\n2,"', 3),
        ('a,b\r1,x\r2,"say ""', 3),
        ('a,"b', 1),
        ('a,"b\n1,x\n2,y\n', 1),
    ],
)
def test_a_file_that_ends_inside_a_quoted_cell_is_refused(read, content, line):
    with pytest.raises(archiver.ArchiveError, match=f"line {line} has a quote.*file is whole"):
        read(content)


@pytest.mark.parametrize("blank", ["", " \n"], ids=["regular", "irregular"])
def test_quotes_may_be_only_text(read, blank):
    texts = ['"Hi" she said', '"open', '5" disk', '"both"']
    content = f"text\tn\n{blank}" + "".join(f"{text}\t1\n" for text in texts)
    with pytest.raises(archiver.ArchiveError, match="bare_quotes=True"):
        read(content, "x.tsv")

    assert read(content, "x.tsv", bare_quotes=True).to_pydict() == {"text": texts, "n": [1] * 4}


@pytest.mark.parametrize(
    ("number", "is_rounded"),
    [
        ("0.12345678901234567890", True),
        ("999999999999999.99", True),
        ("1e-400", True),
        ("0.30000000000000004", False),
        ("0.10000000000000001", False),
        ("1.000000000000000056e-01", False),
        ("0.10000000000000000000", False),
        ("-0.00", False),
    ],
)
def test_a_number_that_a_float_rounds_gets_a_note(read, number, is_rounded):
    for name, content in {
        "x.csv": f"a,b\nx,0.5\nx,\nx,{number}\n",
        "german.csv": f"a;b\nx;1.000,5\nx;{number.replace('.', ',')}\n",
        "x.jsonl": f'{{"b": 0.5}}\n{{"b": {number}}}\n',
    }.items():
        assert read(content, name)["b"][-1].as_py() == float(number)
        assert read.notes.count("rounded to float64") == is_rounded


def test_the_format_of_text_with_another_suffix_can_be_named(read):
    assert read("a\tb,c\nx\ty,z\n", "x.dat", text_format="tsv").column_names == ["a", "b,c"]


def column_of(read, cells, **options):
    table = read("key,value\n" + "".join(f'k,"{cell}"\n' for cell in cells), **options)
    return table["value"].to_pylist()


@pytest.mark.parametrize("blank", ["", " \r\n"], ids=["regular", "irregular"])
def test_line_breaks_in_quotes_are_kept(read, blank):
    table = read(f'a,b\r\n{blank}1,"w\r\nx\ny\rz"\r\n')

    assert table["b"].to_pylist() == ["w\r\nx\ny\rz"]


@pytest.mark.parametrize(
    ("cells", "mark", "numbers"),
    [(["1,2", "3,45", "7"], ",", [1.2, 3.45, 7]), (["1.10", "1.1", "2"], ".", [1.1, 1.1, 2])],
)
def test_lists_and_versions_stay_text_unless_the_decimal_mark_is_named(read, cells, mark, numbers):
    assert column_of(read, cells) == cells and f"pass decimal={mark!r}" in read.notes
    assert column_of(read, cells, decimal=mark) == numbers and not read.notes


@pytest.mark.parametrize(
    ("cells", "values", "note"),
    [
        (["1.9", "1.10"], [1.9, 1.1], "1.10 become 1.1"),
        (["-1.1", "-1.10"], [-1.1, -1.1], "-1.10 become -1.1"),
        (["1", "1.0"], [1.0, 1.0], "1.0 become 1"),
        (["1,05", "3,45"], [1.05, 3.45], "commas are read as decimal marks"),
        (["+49", "+1"], [49, 1], "+49 become 49"),
        (["555 123 456"], [555123456], "555 123 456 become 555123456"),
        (["12E3"], [12000.0], "12E3 become 12000"),
        (["2024.1.5"], [date(2024, 1, 5)], "2024.1.5 become 2024-01-05"),
        (["2024-01-02T03:00+01"], [datetime(2024, 1, 2, 2, tzinfo=timezone.utc)], "02:00:00"),
    ],
    ids=str,
)
def test_a_spelling_that_may_have_meant_something_gets_a_note(read, cells, values, note):
    assert column_of(read, cells) == values and note in read.notes and "text=" in read.notes
    assert column_of(read, cells, text=["value"]) == cells and not read.notes


@pytest.mark.parametrize(
    "cells", [["1.10", "2.25"], ["1.0", "2.25"], ["1", "2.25", "1e+20"], ["2024-01-02T03:00+00:00"]]
)
def test_the_usual_ways_to_print_a_value_get_no_note(read, cells):
    assert str not in map(type, column_of(read, cells)) and not read.notes


def test_a_version_far_from_its_twin_gets_a_note(read):
    read("a,b\n" + "some text to fill the first batch,1.1\n" * 30_000 + "x,1.10\n")

    assert "1.10" in read.notes


def test_a_column_that_the_named_decimal_mark_does_not_fit_gets_a_note(read):
    assert column_of(read, ["1.5"], decimal=",") == ["1.5"] and "stays text" in read.notes


def test_json_columns_can_be_kept_as_text(read):
    content = '{"a": 0.12345678901234567890, "b": 1.10}\n{"a": [1.10, "x"]}\n{"a": "y"}\n{"b": 2}'

    assert read(content, "x.jsonl", text=["a"]).to_pydict() == {
        "a": ["0.12345678901234567890", '[1.10, "x"]', "y", None],
        "b": [1.1, None, None, 2],
    }
    assert not read.notes


def test_a_json_key_that_occurs_twice_gets_a_note(read):
    assert read('{"a": 1, "a": 2}', "x.jsonl")["a"].to_pylist() == [2] and "twice" in read.notes


@pytest.mark.parametrize(
    "options", [{"header": "2"}, {"header": 1.5}, {"delimiter": 9}, {"encoding": 8}, {"text": 3}]
)
def test_an_argument_of_the_wrong_type_is_named(read, options):
    with pytest.raises(archiver.ArchiveError, match=f"^{next(iter(options))}= takes"):
        read(CLEAN, **options)


WORDS = ["x", "Zoë", "€", "“hi”", "½ µm", "©™±§", "ÉCOLE", "é"]
ENCODINGS = ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@settings(max_examples=60)
@given(st.data(), st.sampled_from(ENCODINGS))
def test_short_files_are_read_in_their_own_encoding(tmp_path_factory, data, encoding):
    words = WORDS if encoding == "cp1252" else [*WORDS, "東京", "😀", "★★★", "Москва"]
    cells = data.draw(st.lists(st.sampled_from(words), min_size=1, max_size=3))
    file = tmp_path_factory.getbasetemp() / "short.csv"
    file.write_bytes("\n".join(["name", *cells]).encode(encoding))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert foreign.read(file)["name"].to_pylist() == cells


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_the_first_letter_beyond_ascii_may_come_late(read, encoding):
    cells = ["x" * 1000] * 1100 + ["NESTLÉ®"] + ["é" * 1000] * 1100

    table = read("".join(f"{cell},1\n" for cell in cells).encode(encoding), header=0)

    assert table.column(0).to_pylist() == cells


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_the_sample_of_wide_text_does_not_cut_a_character(read, encoding):
    for start in ("x", "xx", "xxx"):
        cell = start + "😀x" * 1000
        assert read(f"name\n{cell}\n".encode(encoding))["name"].to_pylist() == [cell]


@pytest.mark.parametrize("rows", [0, 1, 500])
def test_a_stray_zero_byte_does_not_make_text_utf_16(read, rows):
    content = "a,b\nx,y\0z\n" + "1,2\n" * rows

    with pytest.raises(archiver.ArchiveError, match="encoding="):
        read(content)
    assert read(content, encoding="utf-8")["b"][0].as_py() == "y\0z"


@pytest.mark.parametrize(
    ("cell", "encoding"),
    [("ÿþ", "cp1252"), ("NESTLÉ®", "utf-16-be"), ("★★★Ā", "utf-16-le"), ("a\0b", "utf-8-sig")],
)
def test_letters_that_look_like_another_encoding(read, cell, encoding):
    assert read(("name\n" + f"{cell}\n" * 99).encode(encoding))["name"].to_pylist() == [cell] * 99


def test_a_byte_order_mark_is_enough(read):
    assert read(("東" * 3000 + "\nx\n").encode("utf-16")).to_pydict() == {"東" * 3000: ["x"]}


def exported(tmp_path, column):
    foreign.write(pa.table({"v": column}), tmp_path / "out.csv")
    return [cell for (cell,) in csv.reader(io.StringIO((tmp_path / "out.csv").read_text()))][1:]


@pytest.mark.parametrize(
    ("values", "kind", "cells"),
    [
        ([2**31 - 1, 0], pa.date32(), ["5881580-07-11", "1970-01-01"]),
        ([86_400_000 * (2**31 - 1)], pa.date64(), ["5881580-07-11"]),
        ([2**62], pa.timestamp("ms"), ["146140482-04-24 15:36:27.904"]),
        ([2**62], pa.timestamp("ms", "Asia/Tokyo"), ["146140482-04-24 15:36:27.904Z"]),
        ([2**63 - 1], pa.timestamp("ns", "Europe/Rome"), ["2262-04-11 23:47:16.854775807Z"]),
        # Berlin was then 53 minutes and 28 seconds ahead, which no offset in minutes can say.
        ([-3 * 10**9], pa.timestamp("s", "Europe/Berlin"), ["1874-12-07 18:40:00Z"]),
        ([[2**31 - 1]], pa.list_(pa.date32()), ['["5881580-07-11"]']),
        ([[1]], pa.list_(pa.timestamp("ns")), ['["1970-01-01 00:00:00.000000001"]']),
    ],
    ids=str,
)
def test_any_date_is_exported_as_itself(tmp_path, values, kind, cells):
    assert exported(tmp_path, pa.array(values, kind)) == cells


def test_a_time_outside_the_day_is_not_exported(tmp_path):
    with pytest.raises(archiver.ArchiveError, match="not within a day"):
        exported(tmp_path, pa.array([90_000], pa.int32()).view(pa.time32("s")))

    assert not [*tmp_path.iterdir()]


def test_a_long_array_in_a_cell_is_exported_whole(tmp_path):
    import numpy as np
    import pandas as pd

    foreign.write(pd.DataFrame({"v": [np.arange(2000) / 3]}), tmp_path / "out.csv")

    (cell,) = foreign.read(tmp_path / "out.csv")["v"].to_pylist()
    assert [*map(float, cell.strip("[]").split())] == [*np.arange(2000) / 3]
