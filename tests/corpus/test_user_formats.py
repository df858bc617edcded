"""Users' own readers, named by `format = "module:name"`."""

import json
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from feeder import DataError, Loader, SettingsError
from feeder._corpus.index.cache import open_index
from feeder._corpus.settings import CorpusSettings
from tests.corpus.files import assert_holds, assert_skips, clips, noise, write, write_clips
from tests.support.docs import blocks
from tests.support.processes import feeder

PRELUDE = "import numpy as np\nfrom feeder.formats import Entry, Skipped\nruns = []\n"
LIST_READER = """
runs.append(1)
for number, line in corpus.lines(corpus.path):
    name, text = line.split(" ")
    yield Entry(name, text=text, line=number)
"""


@pytest.fixture
def data(tmp_path):
    write_clips(tmp_path / "data", "a.wav", "b.wav")
    write(tmp_path / "data/list.txt", "a.wav One.\n\nb.wav Two.\n")
    return tmp_path / "data"


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Writes `Mine.Read` with the given body, which begins on line 5 of its file."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def define(body, *, restart=True):
        body = textwrap.indent(body.strip(), "    ")
        write(tmp_path / "code/Mine.py", f"{PRELUDE}def Read(corpus):\n{body}\n")
        if restart:
            sys.modules.pop("Mine", None)

    yield define
    sys.modules.pop("Mine", None)


@pytest.fixture
def read(tmp_path, data, cache):
    def read(path="list.txt", format="Mine:Read", verify=False, **settings):
        corpus = CorpusSettings(path=str(data / path), format=format, **settings)
        corpus = corpus.with_module_folder(tmp_path / "code")
        return open_index(corpus, cache, workers=2, verify=verify)

    return read


@pytest.fixture
def project(tmp_path):
    """Writes the example of the docs, and a corpus for it."""
    folder = tmp_path / "project"
    write(folder / "audacity.py", *blocks("guides/own-format.md", "python"))
    (config,) = blocks("guides/own-format.md", "toml")
    write(folder / "config.toml", config + "batch_size = 2\n")
    for day in ("mon", "tue"):
        write_clips(folder / "interviews", f"{day}.wav", frames=64_000)
        labels = "0\t1.5\tal: Go on.\n1.5\t2\t(noise)\n2\t3.5\tbo: No.\n"
        write(folder / f"interviews/{day}.txt", labels)
    return folder


def test_the_example_of_the_docs_serves_a_loader_and_resumes_after_a_move(project, start):
    with Loader(project / "config.toml", "train") as loader:
        batches = iter(loader)
        first = list(next(batches).ids)
        state = loader.state_dict()
        rest = [list(batch.ids) for batch in batches]
    spans = [f"{day}.wav@{span}" for day in ("mon", "tue") for span in ("0-1.5", "2-3.5")]
    assert sorted(first + rest[0]) == spans

    moved = project.rename(project.with_name("moved"))
    with (moved / "audacity.py").open("a") as file:
        file.write("# An edit that changes no clip.\n")
    with Loader(start(moved / "config.toml").address, "train") as loader:
        loader.load_state_dict(state)
        assert [list(batch.ids) for batch in loader] == rest


def test_commands_find_a_reader_in_the_current_folder(project):
    (project / "config.toml").unlink()
    result = feeder("init", "interviews", "--format", "audacity:read", cwd=project)
    assert 'as "audacity:read": 4 clips' in result.stdout, result.stderr
    result = feeder("check", project / "config.toml", "--json", "--items")
    report = json.loads(result.stdout)
    assert [item["speaker"] for item in report["items"]] == ["al", "bo"] * 2
    assert [each["line"] for each in report["skipped"]] == [2, 2]


def test_importing_the_public_types_is_light():
    script = "import sys, feeder.formats; assert not {'numpy', 'msgspec'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_entries_are_resolved_and_checked_like_any_other(define, read, data):
    write_clips(data, "wavs/c.wav", "wavs/d.wav", "wavs/e.wav")
    define("return [Entry(name, line=at) for at, name in enumerate('c d gone e c'.split(), 1)]")
    index = read(".")
    assert (index.format, index.unread_text_files) == ("Mine:Read", [])
    assert_holds(index, "c", "d", "e")
    assert_skips(index, (3, "not found"), (5, "duplicate audio"))


def test_the_corpus_settings_apply(define, read, data, tmp_path):
    write_clips(tmp_path / "elsewhere/deep", "c.wav")
    write(data / "list.txt", "D:/voice/c.wav 好\r\n".encode("gbk"))
    define(LIST_READER.replace(", line=number", ""))
    index = read(audio_root=str(tmp_path / "elsewhere/deep"), encoding="gbk", speaker="bo")
    assert clips(index) == [("D:/voice/c.wav", "bo", "好")]
    with pytest.raises(SettingsError, match="does not use `columns`"):
        read(columns=("audio",))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_lines_are_decoded_like_any_manifest(define, read, data, encoding, end):
    write(data / "list.txt", f"a.wav 好{end}{end}b.wav é{end}".encode(encoding))
    define(LIST_READER.replace("text=text", "text=text, speaker=' ' + text"))
    assert clips(read()) == [("a.wav", "好", "好"), ("b.wav", "é", "é")]


def test_paths_numbers_and_numpy_values_are_converted(define, read):
    define("""
extras = {"snr": np.float32(0.1), "clean": np.True_, "none": float("nan")}
yield Entry(corpus.path / "a.wav", text=" Go\\non. ", speaker=7, extras=extras, line=np.int64(1))
yield Entry("b.wav", id=np.int64(2), text=np.str_("No."), speaker=7.0, channel=np.int8(0),
            start=np.float32(0.025), duration="0.05")
yield Entry("b.wav", start="soon", line=3)
yield Entry(None, line=4)
yield Skipped("too quiet", line=5)
yield Entry("b.wav", start=np.nan, duration=0.05, line=6)
""")
    index = read(".")
    assert clips(index) == [("a.wav", "7", "Go on."), ("2", "7", "No.")]
    assert {name: cells[0] for name, cells in index.extras.items()} == {
        "snr": "0.1",
        "clean": "true",
    }
    np.testing.assert_array_equal(index.read(1), noise("b")[400:1200])
    causes = ['"soon" is not a time', "no audio path", "too quiet", '"nan" is not a time']
    assert_skips(index, *enumerate(causes, 3))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (LIST_READER.replace("text=text", "text={'One.': 'x'}[text]"), r", line 3: .*Key.*py:8\.$"),
        ("rows = list(corpus.lines('list.txt'))\nreturn 1 / 0", r": .*ZeroDiv.*Mine\.py:6\.$"),
        ("import json\nyield json.loads(corpus.path.read_text())", r": .*JSON.*Mine\.py:6\.$"),
        ("raise SystemExit('no')", r": it raised SystemExit\('no'\)"),
        ("yield Entry('a.wav', txt='Go.')", r": .*unexpected keyword argument 'txt'.*py:5"),
        ("pass", ": it returned None, but must yield"),
        ("yield {'audio': 'a.wav'}", r": it gave \{'audio.*must yield `feeder.formats.Entry`"),
        ("yield Entry(b'a.wav', line=2)", ", line 2: it gave `audio=b'a.wav'`, which must be a"),
        ("yield Entry('a.wav', text=['Go'])", r": it gave `text=\['Go'\]`"),
        ("yield Entry('a.wav', channel='left')", ": it gave `channel='left'`"),
        ("yield Entry('a.wav', line=2**70)", ": it gave `line="),
        ("yield Entry('a.wav', extras={'ids': [1]})", r": it gave `extras\['ids'\]=\[1\]`"),
    ],
)
def test_a_failing_reader_is_named_with_its_file(define, read, body, message):
    define(body)
    with pytest.raises(DataError, match=rf"reader Mine:Read failed on .*list\.txt{message}"):
        read()


@pytest.mark.parametrize(
    ("format", "error", "message"),
    [
        ("absent:read", SettingsError, "No module named 'absent'.*must be in .*code"),
        ("Mine:read", SettingsError, r"Mine\.py has no `read`"),
        ("Mine:runs", SettingsError, "must name a function"),
        ("Mine:", SettingsError, 'must be "module:name"'),
        ("Mine.Read", SettingsError, 'Unknown corpus format.*"module:name"'),
        ("os:getcwd", DataError, "A reader takes one argument"),
    ],
)
def test_a_wrong_name_is_explained(define, read, format, error, message):
    define(LIST_READER)
    with pytest.raises(error, match=message):
        read(format=format)


def test_a_syntax_error_is_reported_with_its_line(define, read):
    define("yield yield = 1")
    with pytest.raises(SettingsError, match=r"Mine\.py, line 5: .*Correct that line"):
        read()


def test_a_reader_runs_once_until_its_source_changes(define, read):
    define(LIST_READER)
    assert list(read().texts) == list(read().texts) == ["One.", "Two."]
    assert sys.modules["Mine"].runs == [1]

    # A running daemon still has the old code, and must not pass its index off as the new code's.
    edited = LIST_READER.replace("text=text", "text=text.upper()")
    define(edited, restart=False)
    assert list(read(verify=True).texts) == ["One.", "Two."]
    define(edited)
    assert list(read().texts) == ["ONE.", "TWO."]


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("list.txt", "corpus.path.read_text()"),
        (".", "corpus.watch('list.txt').read_text()"),
        (".", "next(corpus.lines('list.txt'))[1]"),
    ],
)
def test_a_changed_file_is_read_again(define, read, data, path, text):
    define(f"yield Entry('a.wav', text={text}.split()[1])")
    assert list(read(path).texts) == ["One."]
    write(data / "list.txt", "a.wav New.")
    assert list(read(path).texts) == ["New."]


def test_a_new_file_is_noticed(define, read, data):
    (data / "more").mkdir()
    define("return map(Entry, corpus.files('*.wav'))")
    assert list(read(".").ids) == ["a.wav", "b.wav"]
    write_clips(data, "more/c.wav")
    assert list(read(".").ids) == ["a.wav", "b.wav", "more/c.wav"]
