"""Labels and vocabularies as people save them."""

import pytest

from litesplit.engine.media.labels import check_label_count, read_labels
from litesplit.engine.media.vocabulary import read_vocabulary
from litesplit.errors import InputMismatch, UnreadableFile

LABELS = ["cat", "café, au lait", "7 up"]


@pytest.mark.parametrize(
    "content",
    [
        "cat\ncafé, au lait\n7 up".encode(),
        "cat \r\ncafé, au lait\r\n7 up\r\n\r\n".encode("utf-8-sig"),
        "cat\rcafé, au lait\r7 up\r".encode("utf-16"),
        "0  cat\n\n2  7 up\n1  café, au lait\n".encode(),
        "0:cat\n1\tcafé, au lait\n2;7 up\n".encode(),
        '0,cat\n1,"café, au lait"\n2,7 up\n'.encode(),
        "{'names': {0: 'cat', 1: 'café, au lait', 2: '7 up'}}".encode(),
    ],
    ids=range(7),
)
def test_every_form_of_a_label_file_gives_its_labels(content):
    assert read_labels(content) == LABELS


def test_indices_may_have_gaps_and_labels_may_be_numbers():
    assert read_labels(b"0 a\n3 b\n") == ["a", "", "", "b"]
    assert read_labels(b"1\n0\n") == ["1", "0"]
    assert read_labels(b"5 euros\n10 euros\n") == ["5 euros", "10 euros"]


@pytest.mark.parametrize(
    ("content", "mentioned"),
    [
        (b"a\n\nb\nc\n", "4 entries.*3 classes.*remove line 2"),
        (b"1 a\n2 b\n3 c\n", "count the indices from 0"),
        (b"a\nb\n", "background"),
        (b"0 a\n1 b\n1 c", "index 1 to 'b' and to 'c'"),
        (b"a\ncaf\xe9\nc", "Line 2 .* UTF-8"),
        (b" \n", "no text"),
    ],
)
def test_labels_that_would_be_shifted_or_garbled_are_refused(content, mentioned):
    with pytest.raises((InputMismatch, UnreadableFile), match=mentioned):
        check_label_count(read_labels(content), 3)


@pytest.mark.parametrize(
    "text",
    [
        "{0: 'cat',\n 1: \"café, au lait\",\n 2: '7 up'}\n",
        "labels = {\r\n  0: 'cat',\r\n  1: 'café, au lait',\r\n  2: '7 up',\r\n}",
        "0: 'cat',\n1: 'café, au lait',\n2: '7 up'",
        '["cat", "caf\\u00e9, au lait", "7 up"]',
        "['cat',\n 'café, au lait', '7 up']",
        '"cat",\n"café, au lait",\n"7 up",\n',
        '{"2": "7 up", "0": "cat", "1": "café, au lait"}',
        '{"0": ["n01", "cat"], "1": ["n02", "café, au lait"], "2": ["n03", "7 up"]}',
        '{"7 up": 2, "cat": 0, "café, au lait": 1}',
        '{"size": 3, "id2label": {"0": "cat", "1": "café, au lait", "2": "7 up"}}',
        '{"categories": [{"id": 2, "name": "7 up"}, {"id": 0, "name": "cat"}, {"id": 1, "name": "café, au lait"}]}',
        '"cat"\n"café, au lait"\n"7 up"',
        '"0","cat"\n"1","café, au lait"\n"2","7 up"',
        '"0";"cat"\r\n"1";"café, au lait"\r\n"2";"7 up"',
        'index,mid,display_name\n0,/m/1,cat\n1,/m/2,"café, au lait"\n2,/m/3,7 up',
        "Label\tID\n7 up\t2\ncat\t0\ncafé, au lait\t1",
        ',name\n0,cat\n1,"café, au lait"\n2,7 up',
        'cat,0\n"café, au lait",1\n7 up,2',
        'cat,,\n"café, au lait",,\n7 up,,',
        'cat,"café, au lait",7 up\n',
        "0 cat\n1 café, au lait\n2 7 up",
        'id,name\n0,cat\n,\n1,"café, au lait"\n2,7 up\n,\n',
        '```json\n["cat", "café, au lait", "7 up"]\n```\n',
    ],
    ids=range(23),
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_python_and_csv_give_their_labels(text, encoding):
    assert read_labels(text.encode(encoding)) == LABELS


@pytest.mark.parametrize(
    "labels",
    [
        ["0 people", "1 person", "2 people"],
        ["0 people", "1 person", "2 people", "3 or more"],
        ["1 star", "2 stars", "3 stars", "4 stars", "5 stars"],
        ["0 stars", "1 star"],
        ["[noise]", "[music]"],
        ["tench, Tinca tinca", "goldfish", "great white shark, man-eater"],
        ["name", "'tis the season"],
    ],
    ids=lambda labels: labels[0],
)
def test_numbers_brackets_and_commas_may_belong_to_the_labels(labels):
    assert read_labels("\n".join(labels).encode()) == labels


@pytest.mark.parametrize(
    "text", ["{0: 'cat',\n 1: 'dog'", '["cat", null]', '{"cat": "dog"}', "[]", "{0: 'a', -1: 'b'}"]
)
def test_json_that_holds_no_labels_is_not_taken_for_lines(text):
    with pytest.raises(UnreadableFile, match="neither a list"):
        read_labels(text.encode())


@pytest.mark.parametrize(
    "text",
    ["<PAD>\r\n\x85\r\n\r\n1984\r\n", "<PAD> 0\n1984 3\n\x85\t1\n  \n", '{"<PAD>": 0, "1984": 3, "\\u0085": 1}'],
    ids=["lines", "numbers", "JSON"],
)
def test_every_form_of_a_vocabulary_gives_each_token_its_number(text):
    assert read_vocabulary(text.encode("utf-8-sig")) == ["<PAD>", "\x85", "", "1984"]


@pytest.mark.parametrize("text", ["", '{"a": 1', '{"a": "b"}', '{"a": 99999999999}'])
def test_what_is_no_vocabulary_is_refused(text):
    with pytest.raises(UnreadableFile, match="vocabulary"):
        read_vocabulary(text.encode())
