import os
import signal
import stat
from pathlib import Path

import pytest

from narrowfloat.dialect.errors import NarrowError
from narrowfloat.tools import outputs
from narrowfloat.tools.outputs import write_outputs


@pytest.fixture(autouse=True)
def earlier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a").write_text("earlier")


def test_a_link_and_the_permissions_survive():
    os.chmod("a", 0o640)
    os.symlink("a", "link")
    write_outputs([("link", "é")])
    assert Path("link").is_symlink()
    assert Path("a").read_bytes() == "é".encode()
    assert stat.S_IMODE(os.stat("a").st_mode) == 0o640


def test_a_new_file_follows_the_umask():
    write_outputs([("x" * 255, b"")])
    assert os.stat("x" * 255).st_mode == os.stat("a").st_mode


@pytest.mark.parametrize(
    ("second", "message"),
    [("absent/b", "No such file"), (".", "directory"), ("b/", "directory"), ("./a", "same file")],
)
def test_one_bad_output_stops_all(second, message):
    with pytest.raises(NarrowError, match=message):
        write_outputs([("a", "new"), (second, "new")])
    assert os.listdir() == ["a"]
    assert Path("a").read_text() == "earlier"


def test_a_pipe_is_written_not_replaced():
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    write_outputs([("pipe", "new")])
    assert os.read(reader, 9) == b"new"
    os.close(reader)
    assert Path("pipe").is_fifo()


def test_standard_output(capfd):
    write_outputs([("-", "one "), ("/dev/stdout", b"two")])
    assert capfd.readouterr().out == "one two"


def test_ctrl_c_waits_until_all_files_are_whole(monkeypatch):
    monkeypatch.setattr(outputs.shutil, "copymode", lambda *_: signal.raise_signal(signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        write_outputs([("a", "new"), ("b", "new")])
    signal.signal(signal.SIGINT, previous)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"a": "new", "b": "new"}
