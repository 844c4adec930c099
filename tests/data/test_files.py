"""Text files as people save them give the rows of a clean file, or an error with file, line and cause."""

import csv
import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.config.data import DataConfig
from tandem.data import open_rows
from tandem.errors import InputError

ROWS = [{"prompt": 'Café "Zoë",\nhow much?', "answer": "007"}, {"prompt": "Half; of 5 €", "answer": "2.50"}]
CSV = 'prompt,answer\n"Café ""Zoë"",\nhow much?",007\nHalf; of 5 €,2.50\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
JSON = json.dumps(ROWS, indent=2, ensure_ascii=False)
RUSSIAN = ("prompt\n" + "Сколько").encode("cp1251")
CHAT = [{"role": "user", "content": "Hi, you"}]


@pytest.mark.parametrize(("name", "text"), [("a.csv", CSV), ("a.jsonl", JSONL), ("a.json", JSON)], ids=lambda x: x[:7])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_line_ends(read, write, name, text, encoding):
    for line_end in ("\n", "\r\n", "\r"):
        assert read(write(name, text.replace("\n", line_end).encode(encoding))) == ROWS


LAYOUTS = {
    "semicolons.csv": 'prompt;answer\n"Café ""Zoë"",\nhow much?";007\n"Half; of 5 €";2.50',
    "tabs.tsv": 'prompt\tanswer\n"Café ""Zoë"",\nhow much?"\t007\nHalf; of 5 €\t2.50\n',
    "title.csv": "Prompt\nExported,2 May,by me\n\n" + CSV,
    "title-with-year.csv": "Report,2024\n" + CSV,
    "blank-rows.csv": CSV.replace("007\n", "007\n\n  \n,\n") + ",\n",
    "index.csv": ',prompt,answer,\n0,"Café ""Zoë"",\nhow much?",007,\n1,Half; of 5 €,2.50\n',
    "joined.csv": CSV.replace("007\n", "007\n\ufeffprompt,answer\n"),
    "CAPITALS.CSV": CSV,
    "blank-lines.jsonl": "\n" + JSONL.replace("}\n", "}\n \n"),
    "array.jsonl": JSON,
    "lines.json": JSONL,
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "splits.json": json.dumps({"test": ROWS[:1], "train": ROWS}),
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "pandas.json": json.dumps({key: dict(enumerate(row[key] for row in ROWS)) for key in ROWS[0]}),
    "joined.jsonl": JSONL.replace("}\n", "}\n\ufeff"),
    "separator-line.csv": "sep=,\n" + CSV,
    "joined-capitals.csv": CSV.replace("007\n", "007\nPrompt,Answer\n"),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(read, write, name):
    assert read(write(name, LAYOUTS[name])) == ROWS


def test_spaces_are_padding_only_where_the_header_has_them_too(read, write):
    assert read(write("a.csv", 'id, prompt \n1, "a, b" \n')) == [{"id": "1", "prompt": "a, b"}]
    assert read(write("a.csv", "id,prompt\n1, Answer: \n")) == [{"id": "1", "prompt": " Answer: "}]


def test_columns_come_as_written_and_in_plain_form(read, write):
    [row] = read(write("a.csv", "PROMPT , Ground Truth \nHi,4\n"))
    assert row == {"PROMPT": "Hi", "prompt": "Hi", "Ground Truth": "4", "ground_truth": "4"}


def test_columns_that_differ_only_in_case_stay_apart(read, write):
    assert read(write("a.csv", "prompt,A,a\nHi,1,2\n")) == [{"prompt": "Hi", "A": "1", "a": "2"}]


@pytest.mark.parametrize("notation", [json.dumps, repr])
def test_a_chat_in_a_cell(read, write, notation):
    quoted = '"' + notation(CHAT).replace('"', '""') + '"'
    rows = read(write("a.csv", f'prompt,other\n{quoted},{quoted}\n"[1, 2]",[]\n'))
    assert rows == [{"prompt": CHAT, "other": notation(CHAT)}, {"prompt": "[1, 2]", "other": "[]"}]


def test_a_file_of_one_row(read, write):
    assert read(write("a.jsonl", json.dumps({"prompt": CHAT}))) == [{"prompt": CHAT}]
    assert read(write("a.jsonl", json.dumps(CHAT))) == [{"prompt": CHAT}]


def test_a_long_cell(read, write):
    assert read(write("a.csv", "prompt\n" + "x" * 200_000)) == [{"prompt": "x" * 200_000}]


@pytest.mark.parametrize(
    ("name", "text", "place"),
    [
        ("a.csv", "Title\n" + CSV, "a.csv, line 5"),
        ("a.jsonl", JSONL.replace("\n", "\n\n"), "a.jsonl, line 3"),
        ("a.json", JSON, "a.json, row 2"),
    ],
    ids=["csv", "jsonl", "json"],
)
def test_the_place_of_a_row(write, name, text, place):
    assert open_rows(write(name, text), DataConfig(), "train").where(1) == place


MISTAKES = [
    ("a.csv", "prompt,answer\na,1\nb, c,2\n", "a.csv, line 3: cells in this row: 3, in the header: 2"),
    ("a.csv", "prompt,answer\na,1\nb\n", "a.csv, line 3: cells in this row: 1"),
    ("a.csv", 'answer,prompt\n1,"a\n2,b\n', "a.csv, line 2: unexpected end of data"),
    ("a.csv", "prompt,answer\n,1\n", "a.csv, line 2: the prompt is empty"),
    ("a.csv", "prompt,x,x \na,1,2\n", "a.csv, line 1: two columns are named 'x'"),
    ("a.csv", "My data\nprompts;answer\na, b, c;1\n", "line 2: no column 'prompt'.*'prompts', 'answer'. Did you mean"),
    ("a.csv", "prompt\n[{'role': 'user'\n", "a.csv, line 2: the chat messages are not valid JSON"),
    ("a.csv", "prompt,answer\n", "has no rows"),
    ("a.csv", "", "has no rows"),
    ("a.csv", b"PK\x03\x04\x14\x00\x81\x8d", "a.csv, line 1: this is not valid utf-8"),
    ("a.csv", "prompt\né\n".encode() + "é\n".encode("cp1252"), "a.csv, line 3: this is not valid utf-8.*data.encoding"),
    ("a.csv", b"prompt\n" + b"What is two and two?\n" * 40 + RUSSIAN, "a.csv, line 43: this is not valid utf-8"),
    ("a.csv", "prompt,answer\na,1\nTotal,1\n,\n", "a.csv, line 3: the last row looks like totals"),
    ("a.csv", RUSSIAN, "a.csv, line 2: this is not valid utf-8"),
    ("a.jsonl", JSONL + '{"prompt": "cut', "a.jsonl: the JSON that starts on line 3 is not valid"),
    ("a.jsonl", JSONL + "7\n", "a.jsonl, line 3: 7 is not a row"),
    ("a.jsonl", JSONL + '{"answer": 1}\n', "a.jsonl, line 3: the prompt is empty or missing"),
    ("a.jsonl", '{"question": "a"}\n', r"a.jsonl\): no column 'prompt'. Columns found: 'question'"),
    ("a.jsonl", "\n", "has no rows"),
    ("a.json", '[\n{"prompt": "a"}\n{"prompt": "b"}]', "not valid .*line 3 column 1"),
    ("a.json", JSON + "\n]", "line 11 is not valid"),
    ("a.json", '[{"prompt": "\\ud83d"}]', "a.json, row 1: the prompt has half of a character"),
    ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "a.jsonl.gz is damaged"),
    ("a.parquet", "text", "a.parquet is not a readable Parquet file"),
    ("a.csv", "prompt\na\nb\nDefine: swift; prompt\nc; d\n", "the header could be line 1 or line 4"),
    ("a.csv", "word,synonym\nslow,late\nswift,prompt\nbig,large\n", "the header could be line 1 or line 3"),
    ("a.csv", "prompt,answer\na,1\nanswer,prompt\n2,b\n", "line 3: the header comes again"),
    ("a.json", '{"prompt": "Solve", "data": [{"prompt": "a"}]}', "also wraps rows"),
    ("a.json", '{"prompt": ["a", "b"], "version": 1}', "not lists of one length"),
    ("a.json", '{"train": [], "test": [{"prompt": "a"}]}', "data.train .* has no rows"),
    ("a.json", '[{"prompt": "a"},\n', "line 1 is not valid"),
    ("a.jsonl", JSONL + '{"prompt": "a", "prompt": "b"}', "line 3 .*an object has two values for 'prompt'"),
    ("a.jsonl", JSONL + '{"prompt": "a", "x": ' + "9" * 5000 + "}", "line 3 .*digits"),
    ("a.json", "[" * 100_000, "line 1 is not valid .*recursion"),
    ("a.xlsx", "", "data.train: the format of .*a.xlsx is unknown"),
]


@pytest.mark.parametrize(("name", "content", "message"), MISTAKES, ids=[message for *_, message in MISTAKES])
def test_mistakes(write, name, content, message):
    with pytest.raises(InputError, match=message):
        open_rows(write(name, content), DataConfig(), "train")


def test_a_named_encoding(read, write):
    path = write("a.csv", RUSSIAN)
    assert read(path, encoding="cp1251") == [{"prompt": "Сколько"}]
    with pytest.raises(InputError, match=r"not valid russian text.*data\.encoding"):
        read(path, encoding="russian")


def test_an_encoding_of_seven_bits(read, write):
    assert read(write("a.csv", "prompt\n日本".encode("iso2022_jp")), encoding="iso2022_jp") == [{"prompt": "日本"}]


def test_formulas_in_windows_1252(read, write):
    formula = "2·3÷4±1=½+¼+x²+y³"
    assert read(write("a.csv", f"prompt\n{formula}".encode("cp1252"))) == [{"prompt": formula}]


def test_rows_with_a_role_are_no_chat(read, write):
    rows = [{"role": "teacher", "prompt": "a"}, {"role": "pupil", "prompt": "b"}]
    for name, content in [("a.json", rows), ("a.jsonl", rows), ("a.json", {"data": rows})]:
        assert read(write(name, json.dumps(content))) == rows


def test_a_guessed_encoding_is_announced(read, write, caplog):
    read(write("a.csv", CSV.encode("cp1252")))
    assert "Windows-1252" in caplog.text


def test_editing_the_file_does_not_change_open_rows(write):
    rows = open_rows(write("a.jsonl", "".join(f'"p{i}"\n' for i in range(200))), DataConfig(), "train")
    write("a.jsonl", "")
    assert [rows[i]["prompt"] for i in (0, 63, 64, -1)] == ["p0", "p63", "p64", "p199"]


CELLS = st.text(" ,;\t|\"'\n\\é€😀\u2028\x85a07[{", max_size=8)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    rows=st.lists(st.fixed_dictionaries({"prompt": CELLS.filter(str.strip), "answer": CELLS}), min_size=1, max_size=4),
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-16"]),
)
def test_any_text_survives_a_file(read, tmp_path_factory, rows, separator, encoding):
    folder = tmp_path_factory.getbasetemp()
    with (folder / "any.csv").open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, ["prompt", "answer"], delimiter=separator)
        writer.writeheader()
        writer.writerows(rows)
    (folder / "any.jsonl").write_text("\n".join(json.dumps(row, ensure_ascii=False) for row in rows), encoding)
    assert read(folder / "any.csv") == read(folder / "any.jsonl") == rows


def test_valid_utf8_is_read_as_utf8_whatever_is_named(read, write):
    assert read(write("a.csv", CSV), encoding="cp1251") == ROWS


def test_a_split_of_bare_texts_is_not_passed_over(read, write):
    assert read(write("a.json", '{"train": ["a"], "test": [{"prompt": "b"}]}')) == [{"prompt": "a"}]


def test_a_title_that_is_not_read_is_reported(read, write, caplog):
    assert read(write("a.csv", "My questions\nprompt\na\nprompt\nb\n")) == [{"prompt": "a"}, {"prompt": "b"}]
    assert "the header is on line 2" in caplog.text and "1 row(s) repeat the header" in caplog.text


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | CELLS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(CELLS, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    rows=st.lists(
        st.fixed_dictionaries({"prompt": CELLS.filter(str.strip)}, optional={"x": VALUES}), min_size=1, max_size=4
    ),
    indent=st.sampled_from([None, 1]),
)
def test_any_rows_survive_json(tmp_path_factory, rows, indent):
    path = tmp_path_factory.getbasetemp() / "any.json"
    one_by_one = "\n".join(json.dumps(row, indent=indent) for row in rows)
    for text in (json.dumps(rows, indent=indent), json.dumps({"data": rows}, indent=indent), one_by_one):
        path.write_text(text)
        [block] = open_rows(path, DataConfig(), "train").blocks()
        assert json.dumps(block) == json.dumps(rows)  # the digest in run.json is made of this text
