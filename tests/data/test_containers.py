"""Structured and binary files are parsed or rejected, under any name. Prose and code are kept."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import zipfile
from compression import zstd

import pytest
from samples import read_samples

from menobit import MenobitError
from menobit.data.containers import json_rows
from menobit.data.containers import text as text_stream

TEXTS = ['The mill, "old" as it is;\nstill turns.', "Der Fluss\tentspringt.", "河流"]
RECORDS = [{"id": index, "meta": {"a": [1]}, "text": text} for index, text in enumerate(TEXTS)]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def format_table(header, rows, delimiter=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return buffer.getvalue()


def create_zip(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, "The mill.")
    return buffer.getvalue()


@pytest.fixture
def read_content(tmp_path):
    def read(content, name="a.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_samples(tmp_path / name)

    return read


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a"])
@pytest.mark.parametrize(
    "content",
    [
        JSON_LINES,
        "\ufeff\r\n" + JSON_LINES.replace("\n", "\r\n").replace('{"id"', '{ "id" '),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        json.dumps(TEXTS),
    ],
    ids=["lines", "windows", "array", "indented-array", "indented-records", "strings"],
)
def test_json_is_parsed(read_content, content, name):
    assert read_content(content, name) == TEXTS


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("block_length", [33, 34, 64, 65_536])
def test_json_is_parsed_across_blocks(read_content, monkeypatch, indent, block_length):
    monkeypatch.setattr(text_stream, "HEAD_LENGTH", block_length)
    quoting = '🙂 {"a": NaN}'
    first = {"a": [True, -1.5e3, 2**70], "score": float("nan"), "text": quoting}
    content = json.dumps([first, {"text": float("nan")}, *RECORDS], indent=indent)
    assert read_content(content, "a.json") == [quoting, *TEXTS]


@pytest.mark.parametrize(
    "table",
    [
        {"version": 1, "data": RECORDS},
        {"name": "rivers", "documents": RECORDS},
        {f"id-{record['id']}": record for record in RECORDS},
        {"id": [0, 1, 2], "text": TEXTS},
        {"id": dict(enumerate("abc")), "text": dict(enumerate(TEXTS))},
        {"columns": ["id", "text"], "index": [0, 1, 2], "data": [*enumerate(TEXTS)]},
    ],
    ids=["wrapped", "any-key", "by-id", "columns", "pandas-columns", "pandas-split"],
)
def test_json_object_may_hold_the_table(read_content, table):
    assert read_content(json.dumps(table), "a.json") == TEXTS
    assert read_content(json.dumps(table, indent=1), "a.json") == TEXTS


@pytest.mark.parametrize("delimiter", ["", "\n"], ids=["array", "lines"])
def test_row_may_span_blocks_up_to_limit(read_content, monkeypatch, delimiter):
    texts = ['mill "a"\n' * 30_000, "river"]
    content = delimiter.join(map(json.dumps, texts)) if delimiter else json.dumps(texts)
    assert read_content(content, "a.json") == texts
    for module in (json_rows, text_stream):
        monkeypatch.setattr(module, "MAX_ROW_BYTES", 100_000)
    with pytest.raises(MenobitError, match="over 100,000 bytes"):
        read_content(content, "a.json")


def test_lone_surrogate_is_replaced(read_content):
    record = '{"text": "mill \\ud83d"}'
    assert read_content(record, "a.jsonl") == read_content(f"[{record}]") == ["mill ?"]


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstd.compress])
def test_compression_is_detected_and_truncation_is_reported(read_content, compress):
    content = compress(JSON_LINES.encode())
    assert read_content(content) == TEXTS
    assert read_content(content + content, "a.jsonl.gz") == TEXTS * 2
    assert read_content(compress(b"The mill.")) == ["The mill."]
    with pytest.raises(MenobitError, match=r"a\.txt cannot be read"):
        read_content(content[:-12])


def test_pipe_is_read_once():
    reader, writer = os.pipe()
    with os.fdopen(writer, "wb") as file:
        file.write(gzip.compress(JSON_LINES.encode()))
    with os.fdopen(reader):
        assert read_samples(f"/dev/fd/{reader}") == TEXTS


@pytest.mark.parametrize(
    "content",
    [
        "sep=;\nid;text\n1;mill\n2;river\n",
        "Rivers, exported today\n\nid,text\n1,mill\n2,river\n",
        "Rivers,\n,\nid,text\n1,mill\n2,river\n",
        "id,text,\n1,mill,\nid,text,\n2,river,\n,,\n",
        'id, "text"\n1, "mill"\n2, river\n',
        "id,body\r1,mill\r2,river",
        "id|text\n1|mill\n2|river\n",
        "mill,1\nriver,0\n",
        "0,1\n7,mill\n8,river\n",
    ],
    ids=[
        "sep",
        "title",
        "padded-title",
        "repeated-header",
        "spaces",
        "unknown-name",
        "bars",
        "no-header",
        "numbered",
    ],
)
def test_spreadsheet_export_is_parsed(read_content, content):
    assert read_content(content, "a.csv") == ["mill", "river"]


def test_first_row_with_recurring_label_is_data(read_content):
    assert read_content("ham\tGo on\nspam\tWin now\nham\tOk\n", "a.tsv") == [
        "Go on",
        "Win now",
        "Ok",
    ]


def test_text_named_as_binary_container_is_refused(read_content):
    with pytest.raises(MenobitError, match=r"text, although its suffix is \.parquet"):
        read_content("Entry not found", "a.parquet")


def test_tsv_may_have_literal_quotes(read_content):
    content = 'sentence\tlabel\n"Go," he said.\t1\n"Stop\t0\n'
    assert read_content(content, "a.tsv") == ['"Go," he said.', '"Stop']


@pytest.mark.parametrize("name", ["a.csv", "a.TSV", "a.txt"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("texts", [TEXTS, ["mill " * 30_000, "river"]], ids=["short", "long"])
def test_table_yields_text_column(read_content, name, delimiter, texts):
    rows = [(index, text, "label") for index, text in enumerate(texts)]
    assert read_content(format_table(["", "Text", "label"], rows, delimiter), name) == texts


def test_csv_may_have_one_column(read_content):
    assert read_content(format_table(["text"], zip(TEXTS)), "a.csv") == TEXTS
    assert read_content("sep=;\ntext\nOne, two.\nThree.\n", "a.csv") == ["One, two.", "Three."]


def test_code_fence_is_named_as_the_cause(read_content):
    with pytest.raises(MenobitError, match="Markdown code fence"):
        read_content(f"```json\n{JSON_LINES}```\n", "a.jsonl")


def test_blank_table_rows_are_skipped(read_content):
    assert read_content("id,text\n1,a\n  \n,\n2,b\n", "a.csv") == ["a", "b"]


REJECTED = {
    "bad-item": ('[{"text": "a"},\n{"body": "b"}]', 'row 2.*"body".*--column'),
    "missing-comma": ('[{"text": "a"}\n{"text": "b"}]', "row 2: the file is not valid JSON"),
    "title-line": ("Export of 3 rows\n" + JSON_LINES, "line 1"),
    "truncated-start": (JSON_LINES[9:], "line 1"),
    "truncated-end": (JSON_LINES[:-9], "line 3"),
    "truncated-array": (json.dumps(RECORDS, indent=2)[:-9], "row 3"),
    "python-dicts": ("".join(f"{record}\n" for record in RECORDS), "double quotes"),
    "repeated-column": ("text,Text\na,b\n", 'several columns named "text"'),
    "no-header": ("Go on.\tVa.\nI ran.\tJe cours.\nHi.\tSalut.\n", '"column_1", "column_2"'),
    "late-latin-1": (b"id,text\n" + b"1,mill\n" * 20_000 + b"2,caf\xe9\n", "line 20002.*not UTF-8"),
    "ragged-row": ("id,text\n" + "1,a\n" * 9 + "2,b, c\n", "line 11: the row has 3 fields"),
    "open-quote": ('id,text\n1,a\n2,"b\n', "unexpected end"),
    "lfs": ("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n", "Git LFS"),
    "annex": ("/annex/objects/SHA256E-s12--4d7a.txt\n", "git-annex"),
    "parquet": (b"PAR1\x15\x04\x15\x00PAR1", "cannot be read.*Parquet"),
    "arrow": (b"\xff\xff\xff\xff\x40\0\0\0", "cannot be read"),
    "office": (create_zip("[Content_Types].xml"), "office document"),
    "nested": (gzip.compress(gzip.compress(create_zip("a.txt"))), "layers of compression"),
    "deep-row": ('{"text": "a"}\n{"a": ' + "[" * 200_000 + "}\n", "line 2: .*too deeply"),
    "ascii-pdf": ("%PDF-1.4\n1 0 obj\n", "PDF"),
    "rtf": ("{\\rtf1\\ansi The mill.}", "RTF"),
    "control-characters": (bytes(range(1, 128)), "binary data"),
}


@pytest.mark.parametrize("case", REJECTED)
def test_unsupported_file_is_rejected_with_the_cause(read_content, case):
    content, message = REJECTED[case]
    with pytest.raises(MenobitError, match=message):
        read_content(content)


@pytest.mark.parametrize(
    "content",
    [
        "[1] A footnote.\n[2] Another.\n",
        '["Hello," she said.]\nHe left.\n',
        '{"text": "a"} is a record.\nIt has one key.\n',
        'Records look like this:\n{"text": "a"}\nand have one key.\n',
        '{"a": 1}\nprint("done")\n',
        "{{Infobox river}}\nThe river rises.\n",
        "{\n    return 0;\n}\n",
        "Hello, world\nGoodbye, moon\nFarewell, sun\n",
        "Words, text, and more\nare here.\nThat is all, truly.\n",
        "Text, images and audio are inputs.\nWe study them, at length.\nResults follow, below.\n",
        "Models read images, text, and audio.\nFirst, we look, then we leap.\n",
        "ALICE:\tHow deep is it?\nBOB:\tThree metres.\nALICE:\tThank you.\n",
        "1.\tThe mill is let.\n1.1.\tRent is due.\n(a)\tIt is paid.\n",
        "int a;\nint b;\nint c;\n",
        "\tmov\tax\n\tadd\tbx\n\tret\t0\n",
        "PAR1 is a receptor.\n",
        "version 2 of Git LFS is at https://git-lfs.github.com/spec/v1\n",
        "\x1b[31merror\x1b[0m\f\n",
    ],
)
def test_prose_and_code_resembling_records_are_plain_text(read_content, content):
    assert read_content(content) == [content]


@pytest.mark.parametrize("name", ["table.h", "cases.py", "notes.md"])
@pytest.mark.parametrize(
    "content",
    ["0x00,0x01,0x02,\n" * 20, "CASES = [\n" + '{"a": 1},\n' * 9 + "]", '{"title": "a"}\n"Go."'],
    ids=["array", "dicts", "front-matter"],
)
def test_source_code_is_never_table_or_json(read_content, content, name):
    assert read_content(content, name) == [content]


def test_header_may_have_spaces_after_delimiters(read_content):
    assert read_content("id, text\n1,mill\n2,river\n") == ["mill", "river"]
