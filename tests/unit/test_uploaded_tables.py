"""Each form in which a spreadsheet saves a table gives the same frame, or an error that names the cause."""

import gzip
import io

import pandas as pd
import pytest

from cortexgrid_nb.protocol.codec import Upload
from cortexgrid_nb.runtime.replica.http.uploads import UploadConverter

CLEAN = "item,count,cost\nCafé Müller,4,0.5\nTea,2500,1234.75\nMilk,1,3.0\n"
EUROPEAN = "item;count;cost\r\nCafé Müller;4;0,5\r\nTea;2.500;1.234,75\r\nMilk;1;3,0\r\n"
EXPECTED = pd.read_csv(io.StringIO(CLEAN))
EQUIVALENT_FILES = {
    "trailing_commas": CLEAN.replace("\n", ",\n").replace("cost,", "cost").encode(),
    "empty_rows": f"{CLEAN},,\n\n,,\n".encode(),
    "thousands": CLEAN.replace("2500", '"2,500"').encode(),
    "decimal_commas": EUROPEAN.encode(),
    "no_break_spaces": EUROPEAN.replace(".", "\u00a0").encode(),
    "windows_1252": EUROPEAN.encode("cp1252"),
    "utf_16_tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "separator_line": f"\ufeffsep=;\n{CLEAN.replace(',', ';')}".encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "json": EXPECTED.to_json(orient="records").encode(),
}
REFUSED_FILES = {
    "remove any title": f"Spring order\n\n{CLEAN}",
    "line 1 has no name": f"Spring order,,\n{CLEAN}",
    "line 5 has 2 field": f"{CLEAN}Rice,2\n",
    "could be 1200": 'item,count\nTea,"1,200"\n',
    "one header row": CLEAN.replace("cost\n", "cost\n,kg,EUR\n"),
    "sum of the others": f"{CLEAN}Total,2505,1238.25\n",
    "#DIV/0!": CLEAN.replace("0.5", "#DIV/0!"),
    "workbook": "PK\x03\x04",
}


def read_upload(data):
    return UploadConverter().convert_value(Upload("table.csv", data), pd.DataFrame)


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_saved_form_gives_the_clean_frame(name):
    pd.testing.assert_frame_equal(read_upload(EQUIVALENT_FILES[name]), EXPECTED)


@pytest.mark.parametrize("cause", REFUSED_FILES)
def test_file_with_no_single_reading_is_refused(cause):
    with pytest.raises(ValueError, match=cause):
        read_upload(REFUSED_FILES[cause].encode())


@pytest.mark.parametrize(
    "text",
    [
        "review\nfine; would buy again\ngood\nbad\n",
        'host,tags,score\n192.168.100.200,"3,4",0.5\n10.100.200.100,"1,2",1.250\n',
        ",ticket,flag\n0,A/5 211,True\n1,113803,\n2,373450,False\n",
        "a,b\n",
    ],
)
def test_regular_file_is_read_as_pandas_reads_it(text):
    pd.testing.assert_frame_equal(read_upload(text.encode()), pd.read_csv(io.StringIO(text)))


def test_large_integers_beside_a_missing_value_are_not_rounded():
    assert int(read_upload(b"id,x\n1234567890123456789,1\n,2\n")["id"][0]) == 1234567890123456789
