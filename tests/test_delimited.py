"""CSV and TSV as people save them: the same rows as a clean file, or an error that names the line."""

import csv
import gzip
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dcn import parts, values
from dcn.errors import DcnError
from dcn.files import Log
from logs import log_of, places, read, written

CLEAN = "ad,price,click\na,2.5,1\nb,,0\n"
ROWS = [["a", "2.5", "1"], ["b", "", "0"]]
NAMES = ["ad", "price", "click"]
CRITEO = ("label", "I1", "I2", "C1")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace(",", separator) for separator in "\t;|\x01"),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", "\r\r\n", "\n  \n", "\n,,\n", ",\n")),
        "\ufeff" + CLEAN,
        CLEAN.strip(),
        CLEAN + "\x1a",
        ("Title\n\n\n" + CLEAN).replace("\n", "\r\r\n").strip(),
        "Clicks by ad\nExported on Monday, by hand\n\n" + CLEAN,
        "Clicks by ad,,\n,,\n" + CLEAN,
        "click\n" + CLEAN,
        "# made by, for, whom\n" + CLEAN,
        "# " + CLEAN,
        "sep=;\nad;price;click\na;2,5;1\nb;;0\n",
        " AD , Price,CLICK \na,2.5,1\nb,,0\n",
        '\ufeff"ad","price","click"\n"a","2.5","1"\n"b","","0"\n',
        '"ad", "price", "click"\n"a", "2.5", "1"\n"b", "", "0"\n',
        ",ad,price,click\n0,a,2.5,1\n1,b,,0\n",
        "click,price,ad\n1,2.5,a\n0,,b\n",
        "ad,price,click\na,2.5,1,\nb,,0,\n",
        "ad,price,click\na,2.5,1\n\ufeffad,price,click\nb,,0\n",
        '"ad","price","click"\na,2.5,1\n\ufeff"ad","price","click"\nb,,0\n',
        # With no time in them, since these bytes name the test, and every worker must find the same names.
        gzip.compress(CLEAN.encode(), mtime=0),
        gzip.compress(b"ad,price,click\na,2.5,1\n", mtime=0)
        + gzip.compress(b"ad,price,click\nb,,0\n", mtime=0),
    ],
)
def test_an_ordinary_file_reads_as_a_clean_one(tmp_path, content):
    assert read(log_of(tmp_path, content), NAMES) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "c,1,0,extra\n", "line 4: expected 3 fields, but found 4"),
        (CLEAN + "\n\nc,1\n", "line 6: expected 3 fields, but found 2"),
        ("ad,price,click\na,1\n" + "b,2,0\n" * 50, "line 2: expected 3 fields"),
        ("ad,price,click\na,1,1,1\n" + "b,2,0\n" * 50, "line 2: expected 3 fields"),
        ("ad,click\n" + "b,2,0\n" * 50, "line 2: expected 2 fields"),
        (CLEAN + '"two\nlines, here",1,0\nc,1\n', "line 6: expected 3"),
        (CLEAN + "# the end\n", "line 4: expected 3"),
        (CLEAN + 'c,1,"0\nd,2,1\n', "line 4: a quote is opened and never closed"),
        (CLEAN + '"c,1,0\nd,2,1\n"e,3,0\n', "line 4: a quote is not closed"),
        (CLEAN + '"c,1,0\nd,2,1\ne",3,0\n', "line 4: a quote here takes in the rows below"),
        (CLEAN + '"a \\"b\\" c",1,0\n', "line 4: a quote is not closed"),
        (CLEAN + "price,ad,click\n1,c,0\n", "line 4: a second header, in another order"),
        ("z,9,1\n" + CLEAN, "line 1: this looks like a row, but the header is below"),
        ("ad,ad ,click\na,b,1\n", "line 1: two columns are named 'ad'"),
        ("1,5,abc\n0,7,def\n", "line 1: .* no header line that names 'click'.* --preset"),
        (CLEAN.encode() + "é,1,0\n".encode("latin-1"), "line 4: this is not UTF-8"),
        (CLEAN.encode("utf-16"), "line 1: this is not UTF-8"),
        (CLEAN.encode("utf-16-le"), "line 1: this is not UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cut short or damaged"),
        (gzip.compress(CLEAN.encode() + b"c,1,0\n" * 90_000, mtime=0)[:-4], "cut short or damaged"),
        ("", "is empty"),
        ("\n \n", "is empty"),
        ("ad;price;click\na;2,5;1\nb;1.234,5;0\n", "line 3, 'price': '1.234,5' is ambiguous"),
        ("ad;price;click\na;2,5;1\nb;1.234;0\n", "line 3, 'price': '1.234' may have a thousands"),
        ("n;price;click\n12;2,5;1\n1.234;3;0\n", "line 3, 'n': '1.234' may have a thousands"),
    ],
    ids=lambda value: repr(value)[-40:],
)
def test_a_broken_file_is_named_by_line_and_cause(tmp_path, content, message):
    with pytest.raises(DcnError, match=f"log.csv.*{message}"):
        read(log_of(tmp_path, content))


def test_late_values_are_not_forced_into_the_type_of_the_early_ones(tmp_path):
    log = log_of(tmp_path, "id,click\n" + "7,0\n" * 40_000 + f"007,0\n2.6,1\n{2**53 + 1},1\n")
    last = list(log.batches(["id"]))[-1]
    assert values.categories(last, 0).to_arrow().to_pylist()[-3:] == ["007", "2.6", "9007199254740993"]
    assert last.locate(40_002).endswith("log.csv, line 40004")


def test_rows_that_begin_with_a_hash_are_rows(tmp_path):
    assert read(log_of(tmp_path, "tag,click\n#a,1\n# b,0\nc,0\n")) == [["#a", "1"], ["# b", "0"], ["c", "0"]]


def test_a_row_of_missing_values_is_kept_for_scoring(tmp_path):
    log = log_of(tmp_path, "a,b\n,\n\nx,y\n", anchors=["a"])
    assert read(log, keep_empty=True) == [["", ""], ["x", "y"]]


def test_a_row_may_equal_a_header_of_numbers(tmp_path):
    assert read(log_of(tmp_path, "0,1\n0,1\n1,0\n", anchors=["1"])) == [["0", "1"], ["1", "0"]]


def test_rows_are_placed_by_their_lines(tmp_path):
    log = log_of(tmp_path, 'Title\n\nad,click\na,1\n\n"b\n\nb",0\n,\nad,click\nc,1\n')
    assert places(log) == ["log.csv, line 4", "log.csv, line 6", "log.csv, line 11"]


def test_only_decimals_lose_their_commas(tmp_path):
    content = "a;b;c;d;click\n-2,5;Paris, TX;1,2;1,2;1\n1,5E-3;10.0.0.1;1,2,3;3;0\n"
    log = log_of(tmp_path, content)
    log.split = ["d"]
    assert read(log) == [["-2.5", "Paris, TX", "1,2", "1,2", "1"], ["1.5E-3", "10.0.0.1", "1,2,3", "3", "0"]]
    assert read(log_of(tmp_path, "a;click\n93.994;1\n")) == [["93.994", "1"]]


@pytest.mark.parametrize("header", ["", "Label,i1,i2,c1\n", "target,int_1,int_2,cat_1\n"])
def test_given_columns_fit_a_file_with_or_without_a_header(tmp_path, header):
    log = log_of(tmp_path, (header + "1,,3,ab\n0,2,,\n").replace(",", "\t"), columns=CRITEO)
    assert read(log, CRITEO) == [["1", "", "3", "ab"], ["0", "2", "", ""]]


def test_a_headerless_file_may_lack_its_label(tmp_path):
    log = log_of(tmp_path, "\t3\tab\n", columns=CRITEO)
    assert (log.names, read(log)) == (["I1", "I2", "C1"], [["", "3", "ab"]])
    with pytest.raises(DcnError, match=r"line 1: expected 4 fields or a header, but found 2"):
        log_of(tmp_path, "1\t2\n", columns=CRITEO)


def test_an_endless_line_or_quote_is_refused_early(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "ROW_BYTES", 100_000)
    with pytest.raises(DcnError, match="line 2: the line is longer"):
        read(log_of(tmp_path, "a,click\n" + "x" * 1_000_000))
    with pytest.raises(DcnError, match="line 2: a quote is not closed"):
        read(log_of(tmp_path, 'a,click\n"x,1\n' + ("y" * 98 + ",0\n") * 60_000))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(st.lists(st.text('ab ,"\n\t#é', max_size=6), min_size=2, max_size=2), min_size=1, max_size=12),
    st.sampled_from(",\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 40),
)
def test_what_the_csv_module_writes_is_read_back_wherever_blocks_end(
    tmp_path_factory, fields, separator, end, block
):
    rows, text = [[*row, "x", "y", "z", "w", "v", "1"] for row in fields], io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=end).writerows([[*"cdefghi", "click"], *rows])
    log = Log([written(tmp_path_factory.mktemp("csv"), text.getvalue())], anchors=["click"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "HEAD_BYTES", block)
        patch.setattr(parts, "BATCH_ROWS", 1)
        assert read(log) == rows
