"""Every kind of file, saved in every way, and damaged in every way."""

import codecs
import contextlib
import gzip
import json
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from gpuwb.errors import UsageError
from gpuwb.files.reading import parse_documents, read_blocks
from gpuwb.workbench.options.campaign import node_names
from tests.files.file_kinds import EVENT, KINDS, NODE, TABLE, as_json, as_list


class _BlockDumper(yaml.SafeDumper):
    def represent_str(self, text):
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)


_BlockDumper.add_representer(str, _BlockDumper.represent_str)


def as_yaml(data):
    return yaml.dump(data, Dumper=_BlockDumper)


def read(kind, content):
    path = Path("saved.yaml")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return KINDS[kind].read(path)


def indented(unit):
    return lambda text: re.sub(r"(?m)^(?:  )+", lambda indent: unit * (len(indent[0]) // 2), text)


def under(prompt):
    return lambda text: f"{prompt}kubectl get it \\\n  -o yaml\n{text}{prompt}"


WAYS = {
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "PowerShell's >": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 under a rule": lambda text: ("# " + "\u2550" * 40 + f"\n{text}").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16-le, no mark": lambda text: text.encode("utf-16-le"),
    "utf-16-be, no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cp1252": lambda text: f"# G\u00fcnter's\n{text}".encode("cp1252"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CRLF through a terminal": lambda text: text.replace("\n", "\r\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no last newline": str.rstrip,
    "tabs": indented("\t"),
    "no-break spaces": indented("\u00a0\u00a0"),
    "colours": lambda text: re.sub(r"\w+", "\x1b[1;34m\\g<0>\x1b[0m", text),
    "fenced": lambda text: f"```console\n$ cat it\n{text}```\n",
    "two prompts": lambda text: f"\n$ cd /tmp\n$ cat it\n{text}",
    "the command alone": lambda text: f"sudo kubectl -n x get it\n{text}",
    **{
        prompt: under(prompt)
        for prompt in (
            *("$ ", "admin@bastion:~$ ", "(gpu) [root@n-1 tmp]# ", "me@mac work % ", "mac:~ me$ ", "bash-5.1$ "),
            *("host% ", "sles:~ # ", "me [ ~ ]$ ", "[12:01:02] me@h:~$ ", "# ", "me@pc MINGW64 ~\n$ "),
            *("\u250c\u2500(me)-[~]\n\u2514\u2500$ ", "work on main\n\u276f "),
            *("\u276f ", "PS C:\\Users\\me> ", "C:\\Users\\me>"),
        )
    },
    "root's prompt": lambda text: f"# cat it\n{text}",
}


def changed(data, key=lambda key: key, value=lambda value: value):
    if isinstance(data, dict):
        return {key(name): changed(item, key, value) for name, item in data.items()}
    return [changed(item, key, value) for item in data] if isinstance(data, list) else value(data)


RESHAPINGS = {
    "upper-case keys": lambda data: changed(data, key=str.upper),
    "lower-case keys": lambda data: changed(data, key=str.lower),
    "capitalised keys": lambda data: changed(data, key=str.capitalize),
    "all in quotes": lambda data: changed(data, value=str),
    "numbers unquoted": lambda data: changed(data, value=lambda text: int(text) if text in tuple("01234") else text),
    "12 as 12.0": lambda data: changed(data, value=lambda value: float(value) if type(value) is int else value),
    "in an array": lambda data: [data],
    "in a List": as_list,
}
FORMS = pytest.mark.parametrize("dump", [as_json, as_yaml])


@FORMS
@pytest.mark.parametrize("kind", KINDS)
def test_a_file_reads_the_same_however_it_was_saved(kind, dump):
    data = KINDS[kind].data
    expected = read(kind, as_json(data))
    assert KINDS[kind].sign in repr(expected)
    for way, save in WAYS.items():
        assert read(kind, save(dump(data))) == expected, way
    for way, reshape in RESHAPINGS.items():
        # A manifest goes on to kubectl, for which a key's case and a value's type matter.
        if kind != "manifest" or way.startswith(("12", "in a")):
            assert read(kind, dump(reshape(data))) == expected, way


def test_a_table_of_events_reads_the_same_however_it_was_saved():
    expected = read("events", TABLE)
    assert [(row["kfd_id"], row["result"]) for row in expected] == [("41234", "failure")]
    ways = WAYS | {
        "tabs": lambda text: re.sub("  +", "\t", text),
        "lower case": lambda text: text.lower(),
        "through grep": lambda text: text.splitlines()[-1],
        "all namespaces": lambda text: re.sub("(?m)^(?=.)", "gpuwb   ", text),
        "kubectl events": lambda text: text.replace("8m ", "8m (x2 over 9m) ").replace("pod/", "Pod/"),
        "an Event with no message": lambda text: f"{text}1m   Normal   Starting   node/001\n",
        "twice, with an empty one": lambda text: text.partition("8m")[0] + text,
    }
    for way, save in ways.items():
        assert read("events", save(TABLE)) == expected, way


@FORMS
@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_or_binary_file_and_a_duplicate_key_are_refused_by_name(kind, dump):
    data = KINDS[kind].data
    text, key = dump(data), max(data.keys() - {"metadata"})
    damages = [
        *((blank, "is empty") for blank in ("", " \n", "\ufeff", "# nothing\n", "$ cat it\n", "---\n", "null")),
        (b"\xff\xfe", "is empty"),
        (gzip.compress(text.encode()), "gzip"),
        (text.encode("utf-16")[:-1], "cut off"),
        (text.encode() + text.encode("utf-16") * 9, "mixes UTF-8 and UTF-16|not a text file"),
        (f"{text:64}\0".encode(), "NUL byte"),
        (dump(data | {"zzz": 1}).replace("zzz", key), f"the key '{key}' appears twice"),
    ]
    if kind != "manifest":
        damages.append((dump(data | {key.swapcase(): data[key]}), "is given twice"))
    for content, cause in damages:
        with pytest.raises(UsageError, match=f"saved.yaml.*({cause})"):
            read(kind, content)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        *((kind, json.dumps(KINDS[kind].data)) for kind in KINDS),
        *((kind, as_yaml(as_list(KINDS[kind].data)).partition("List")[0] + "List") for kind in ("nodes", "events")),
        ("config-map", as_yaml({"data": KINDS["config-map"].data["data"]}).rstrip()),
    ],
    ids=lambda value: value[:8],
)
def test_json_and_kubectls_yaml_are_refused_wherever_they_are_cut(kind, text):
    for end in range(0, len(text), 1 + len(text) // 150):
        with pytest.raises(UsageError, match=r"saved\.yaml"):
            read(kind, text[:end])


def test_a_cut_off_event_or_node_is_never_read_in_silence_as_none(caplog):
    last_row = TABLE.index("8m")
    cut = [
        *(("events", TABLE[:end]) for end in (TABLE.index("9m"), *range(last_row + 1, len(TABLE) - 1))),
        *(
            (kind, as_yaml(data)[:end])
            for kind, data in (("events", EVENT), ("nodes", NODE))
            for end in range(0, 330, 3)
        ),
    ]
    for kind, text in cut:
        caplog.clear()
        with contextlib.suppress(UsageError):
            assert read(kind, text) or caplog.text, text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"a": [1, 2,], // one\n "b": "//, ]", /* two */}', [{"a": [1, 2], "b": "//, ]"}]),
        ('{"a": 550.90, "b": 1.5, "c": NaN} {"a": 1}', [{"a": "550.90", "b": 1.5, "c": "NaN"}, {"a": 1}]),
        ('{"a": 1}\n---\na: 2\n', [{"a": 1}, {"a": 2}]),
        ("{a: [001, no, 12:30, '1', !!str 2, ~, True]}", [{"a": ["001", "no", "12:30", "1", "2", None, True]}]),
        ("a: &x {b: 1, c: 2}\nd: {c: 3, <<: *x}", [{"a": {"b": 1, "c": 2}, "d": {"b": 1, "c": 3}}]),
        ("a:\n-\tb:\t1\n", [{"a": [{"b": 1}]}]),
    ],
)
def test_what_is_plain_is_taken(text, expected):
    assert parse_documents(text, "file") == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"a": {"b": [{"c": 1, "c": 2}]}}', r"'c' appears twice in a\.b\[0\]"),
        ('// one\n{"Iterations": }', "line 2, column 16: not valid JSON"),
        ('{"DeviceIDs": [0 1]}', "not valid JSON"),
        ("{\u201cRecipe\u201d: \u201cmem\u201d}", "double quotes"),
        ('{"a": "\\ud800"}', "half a character"),
        ("a: 1\nb:", "line 2: the text is cut off"),
        ("a: {{ value }}", "template"),
        ("a: !!python/name:os.system", "the tag .* is unknown"),
        ("a: &a [*a]", "contains itself"),
        ("script: |\n\tx\n    y\n", "spaces, not tabs"),
        ("a:\n  b:\n\tc: 1\n", "line 3.*spaces, not tabs"),
    ],
)
def test_what_is_not_plain_is_refused(text, cause):
    with pytest.raises(UsageError, match=cause):
        parse_documents(text, "file")


@pytest.mark.parametrize("path", ["absent", ".", "~no-such-user/x", "a\0b", "x" * 5000], ids=lambda path: path[:9])
def test_a_path_that_cannot_be_read_is_refused(path):
    with pytest.raises(UsageError, match="cannot read"):
        KINDS["fleet"].read(path)


def test_a_node_or_event_that_lost_its_quotes_or_capitals_means_the_same():
    retyped = as_yaml(NODE).replace("'True'", "True").replace("'4'", "4.0").replace("'3'", "' 3'")
    assert read("nodes", retyped) == read("nodes", as_json(NODE))
    assert read("events", as_json(EVENT).replace("TestFailed", "testfailed")) == read("events", as_json(EVENT))
    with pytest.raises(UsageError, match=r"nodes\[0\].status.capacity.nvidia.com/gpu: 'n/a' is not a whole number"):
        read("nodes", as_yaml(NODE).replace("'4'", "n/a"))


def test_a_count_too_large_for_a_table_is_refused_or_left_out():
    with pytest.raises(UsageError, match="9999 is no count of GPUs"):
        read("nodes", as_yaml(NODE).replace("'4'", "9" * 25))
    labelled = as_yaml(NODE).replace("gpuwb/verdict: fail", f"nvidia.com/gpu.count: '{'9' * 25}'")
    assert read("nodes", labelled)[0]["gpus"] == 4


def test_a_list_of_nodes_may_be_the_text_of_a_file():
    assert node_names("\ufeffnode/001\r\n\tnode/gpu-a1\r\n001, b\r\n") == ("001", "gpu-a1", "b")
    assert node_names("me@h:~$ kubectl get nodes -o custom-columns=NAME:.metadata.name\nNAME\noc\n$ ") == ("oc",)
    assert node_names("oc\nb") == node_names("- oc\n- b\n") == ("oc", "b")


def test_a_prompt_below_takes_no_line_of_the_text_with_it():
    assert read("settings", "context: a\u00a0\n$ ").context == "a"
    assert read("events", f"{TABLE.splitlines()[-1]}\n$ ") == read("events", TABLE)


def test_a_message_is_read_by_the_rules_of_a_file(caplog):
    def rows(old, new):
        return read("events", as_json(EVENT | {"message": EVENT["message"].replace(old, new)}))

    assert rows("suitesResult", "SuitesResult") == rows(":2,", ': "2",') == read("events", as_json(EVENT))
    assert [row["result"] for row in rows('"failure"', '"failure","gemm":"success"')] == [None]
    assert "'gemm' appears twice" in caplog.text


def test_a_recipe_cut_off_before_a_bound_does_not_lift_the_limit_in_silence(caplog):
    read("recipe", "name: site\nactions: {kind: memory, seconds: 5}\nlimits:\n- measurement: time_slowed\n")
    assert "lifts the limit on time_slowed" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_log_is_read_in_blocks_of_whole_lines(encoding):
    # Lines of five characters put every one of them at some block's edge.
    # With no byte-order mark, UTF-16 that is dense with accents cannot be told from other text.
    line = "abc" if encoding == "utf-16-be" else "ab\u00e9"
    Path("log").write_bytes((f"{line}\r\n" * 700_000 + "\0" * 99 + "\x1b[31mcut").encode(encoding))
    *blocks, last = read_blocks("log")
    assert len(blocks) > 3
    assert all(block.endswith("\n") for block in blocks)
    is_same = "".join([*blocks, last]) == f"{line}\n" * 700_000 + "\ncut"
    assert is_same


_TEXT = st.text(max_size=8)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**20), 10**20) | _TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXT, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(_TEXT.filter(lambda key: key != "<<"), _VALUES, min_size=1, max_size=3))
def test_whatever_a_library_writes_is_read_back(data):
    for text in (json.dumps(data), yaml.safe_dump(data), yaml.safe_dump(data, default_flow_style=True)):
        # Only YAML writes a first key in double quotes and then goes on in its own way.
        if text == json.dumps(data) or not text.startswith('{"'):
            assert parse_documents(text, "file") == [data]


_SCRAPS = st.sampled_from(
    [*"\n\t :,-[]{}\"'#&*!|>%\\\0", "", "<<: ", "? ", "&a ", "*a", "null", "-1", "1e999", "9" * 5000, "0x_", "---\n"]
)
_ODD_VALUES = _VALUES | st.sampled_from(
    [float("nan"), float("inf"), 1.5, 10**400, "9" * 5000, "\u00b2", "0001-01-01T00:00:00+23:00", "\ud800", [[]], [{}]]
)


def _places(data):
    for key in data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ():
        yield data, key
        yield from _places(data[key])


@st.composite
def damaged_files(draw):
    kind = draw(st.sampled_from(sorted(KINDS)))
    data = json.loads(json.dumps(KINDS[kind].data))
    for _ in range(draw(st.integers(0, 2))):
        places = list(_places(data))
        holder, key = places[draw(st.integers(0, len(places) - 1))]
        holder[key] = json.loads(json.dumps(draw(_ODD_VALUES)))
    text = draw(st.sampled_from([as_json, as_yaml, *([lambda _: TABLE] if kind == "events" else [])]))(data)
    for _ in range(draw(st.integers(0, 2))):
        start = draw(st.integers(0, len(text)))
        text = text[:start] + draw(_SCRAPS) + text[start + draw(st.integers(0, 9)) :]
    return kind, text


@given(damaged_files())
def test_a_damaged_file_is_read_or_refused_by_name_and_nothing_else_escapes(damaged):
    try:
        read(*damaged)
    except UsageError as error:
        message = str(error)
    else:
        return
    assert "saved.yaml" in message
