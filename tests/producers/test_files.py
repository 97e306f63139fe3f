import pytest

from stepline import SteplineError
from stepline.producers.files.formats import read_events

EVENTS = [{"id": "007", "text": "Hello, my card\nis late"}, {"id": "8", "text": "Ça va; merci"}]
CLEAN = 'id,text\n007,"Hello, my card\nis late"\n8,Ça va; merci\n'


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [event for _, event in read_events(tmp_path / name)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("id,text", " ID , Text"),
        "Tickets of March,\n\n" + CLEAN + ",\n\n",
        'id;text\n007;"Hello, my card\nis late"\n8;"Ça va; merci"',
        'id\ttext\t\n007\t"Hello, my card\nis late"\t\n8\tÇa va; merci\t\n',
    ],
)
def test_a_table_gives_the_same_events_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, "t.csv", content) == EVENTS


def test_commas_in_a_single_column_are_not_taken_for_a_layout(tmp_path):
    with pytest.raises(SteplineError, match="Quote any cell"):
        read(tmp_path, "t.csv", "text\nFirst\nHello, there\nThird\n")


def test_a_first_column_named_with_a_hash_is_no_comment(tmp_path):
    assert read(tmp_path, "t.csv", "#,name\n1,a\n") == [{"#": "1", "name": "a"}]


def test_json_and_json_lines(tmp_path):
    assert read(tmp_path, "t.jsonl", '\ufeff{"n": 1}\r\n\r\n{"n": 2}') == [{"n": 1}, {"n": 2}]
    assert read(tmp_path, "t.json", '[{"n": 1},\n {"n": 2}]') == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", CLEAN + "9,a,b\n", "t.csv:5: the row has 3 cells"),
        ("t.csv", CLEAN + '9,"never closed\n', "t.csv:5: unexpected end of data"),
        ("t.csv", "id,ID\n1,2\n", "two columns are named 'id'"),
        ("t.csv", CLEAN.encode("cp1252"), "Save it as UTF-8"),
        ("t.jsonl", "{}\n{oops\n", "t.jsonl:2: this line is not one JSON value"),
        ("t.json", "{}\n{}\n", "end its name in .jsonl"),
        ("t.xlsx", "", "Cannot tell the format"),
    ],
)
def test_a_bad_file_gets_its_line_and_a_fix(tmp_path, name, content, message):
    with pytest.raises(SteplineError, match=message):
        read(tmp_path, name, content)
