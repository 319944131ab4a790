"""`fetch`, against a server on this computer."""

from functools import partial
from hashlib import sha256
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import pytest

from vibus.errors import InputError
from vibus.scenes import downloads
from vibus.scenes.downloads import Download, fetch

TILES = {"train/a.laz": b"first" * 999, "train/b.laz": b"second" * 999, "val/c.laz": b"third"}
CLASSES = "id,name\n2,ground\n"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Publishes TILES as the only data set, and notes what is asked for."""
    folder, asked, cut_short = tmp_path / "published", [], set()

    class Handler(SimpleHTTPRequestHandler):
        def copyfile(self, source, output):
            asked.append(self.path)
            output.write(source.read(100 if self.path in cut_short else -1))

    folder.mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder))
    Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    files = {}
    for place, content in TILES.items():
        name = Path(place).name
        (folder / name).write_bytes(content)
        files[place] = f"http://127.0.0.1:{server.server_port}/{name}", sha256(content).hexdigest()
    monkeypatch.setattr(downloads, "DOWNLOADS", {"tiles": Download(files, CLASSES, "© Someone")})
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)

    def stop():
        server.shutdown()
        server.server_close()

    yield SimpleNamespace(folder=folder, asked=asked, cut_short=cut_short, stop=stop)
    stop()


def contents(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_a_fetch_gives_a_data_folder_and_the_credit(host, capsys):
    assert fetch("tiles", None) == Path("tiles")
    assert contents("tiles") == TILES | {"classes.csv": CLASSES.encode()}
    assert Path("tiles/val/c.laz").stat().st_mode == Path("tiles/classes.csv").stat().st_mode
    assert "© Someone" in capsys.readouterr().out


def test_a_broken_connection_leaves_whole_files_and_resumes(host):
    host.cut_short.add("/b.laz")
    with pytest.raises(InputError, match="b.laz: the connection failed"):
        fetch("tiles", Path("data"))
    assert list(contents("data")) == ["train/a.laz"]
    host.cut_short.clear()
    assert contents(fetch("tiles", Path("data"))).items() > TILES.items()
    assert host.asked == ["/a.laz", "/b.laz", "/b.laz", "/c.laz"]


def test_a_wrong_download_is_dropped(host):
    (host.folder / "a.laz").write_bytes(b"<html>Sign in to use this network</html>")
    with pytest.raises(InputError, match="a.laz: the download has the wrong checksum"):
        fetch("tiles", None)
    assert contents("tiles") == {}


def test_a_missing_file_or_server_is_named(host):
    (host.folder / "a.laz").unlink()
    with pytest.raises(InputError, match="a.laz: the server answered 404"):
        fetch("tiles", None)
    host.stop()
    with pytest.raises(InputError, match="a.laz: the connection failed"):
        fetch("tiles", None)


def test_the_users_files_are_kept(host):
    folder = fetch("tiles", None)
    (folder / "classes.csv").write_text("id,name\n2,road\n")
    (folder / "train/a.laz.clicks.csv").write_text("x,y,z,class\n")
    before = contents(folder)
    (folder / "val/c.laz").unlink()
    assert contents(fetch("tiles", None)) == before

    (folder / "train/b.laz").write_bytes(b"edited")
    with pytest.raises(InputError, match="b.laz: is not the published file"):
        fetch("tiles", None)
    assert contents(folder) == before | {"train/b.laz": b"edited"}


def test_an_unknown_name_is_refused(host):
    with pytest.raises(InputError, match="'tile': choose from tiles"):
        fetch("tile", None)
