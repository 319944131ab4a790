"""Class lists and clicks, as people really save them."""

import numpy as np
import pytest

import vibus

CLEAN = "x,y,z,class\n0.5,0,0,wall\n1.5,0,0,7\n2.5,0,0,wall\n"
SAVED_AS = {
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "capitals": CLEAN.upper(),
    "title and empty rows": "My clicks, June\n\n" + CLEAN.replace("\n", "\n,,,\n"),
    "padded and quoted": CLEAN.replace(",", ", ").replace("wall", '"wall" '),
    "other columns": "note,class,z,y,x\nhm,wall,0,0,.5\n,7.0,0,0,1.5\n,wall,0,0,25e-1\n",
    "CloudCompare": "//X Y Z class\n0.5 0 0 wall\n1.5 0 0 7\n2.5 0 0 wall\n",
}


@pytest.fixture
def data(tmp_path):
    vibus.write(vibus.Scene(np.arange(30)[:, None] * [0.1, 0, 0]), tmp_path / "a.ply")
    (tmp_path / "classes.csv").write_text("id,name\n3,wall\n7,floor\n")
    return tmp_path


def counts(data):
    return {entry["name"]: entry["points"] for entry in vibus.info(data)["classes"]}


@pytest.mark.parametrize("form", SAVED_AS)
def test_clicks_mean_the_same_however_they_are_saved(data, form):
    (data / "a.ply.clicks.csv").write_bytes(SAVED_AS[form].encode())
    assert counts(data) == {"wall": 2, "floor": 1}


def test_accents_match_however_they_are_composed(data):
    (data / "classes.csv").write_text("id,name\n3,fa\u00e7ade\n", encoding="utf-8")
    (data / "a.ply.clicks.csv").write_text("x,y,z,class\n0,0,0,fac\u0327ade\n", encoding="utf-8")
    assert counts(data) == {"fa\u00e7ade": 1}


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("a.ply.clicks.csv", "0.5,0,0,wall\n", "no header line"),
        ("a.ply.clicks.csv", CLEAN + "0,5,0,0,wall\n", "line 5: 5 values"),
        ("a.ply.clicks.csv", CLEAN + "1,0,0,\n", "line 5: 'class' is empty"),
        ("a.ply.clicks.csv", CLEAN + "1,0,0,roof\n", "line 5: class 'roof' is not one of"),
        ("a.ply.clicks.csv", CLEAN + "500,0,0,wall\n", "line 5: the click is 497 from"),
        ("a.ply.clicks.csv", CLEAN + "0.5,0,0,floor\n", "line 5: the same point.*line 2"),
        ("a.clicks.csv", CLEAN, "matches no scan"),
        ("classes.csv", "id,name\n3,wall\n3,floor\n", "line 3: id 3 is both"),
        ("classes.csv", "id,name\nwall,3\n", "line 2: an id must be a whole number"),
    ],
)
def test_mistakes_name_the_file_and_line(data, file, text, cause):
    (data / file).write_text(text)
    with pytest.raises(vibus.InputError, match=f"{file}.*{cause}"):
        vibus.info(data)


def test_clicks_win_over_stored_labels_and_las_defaults_apply(tmp_path):
    labels = np.array([0, 1, 7, 18, 2, 2, 6, 1])
    vibus.write(vibus.Scene(np.arange(8)[:, None] * [1, 0, 0], labels=labels), tmp_path / "a.las")
    assert counts(tmp_path) == {"ground": 2, "building": 1}
    (tmp_path / "a.las.clicks.csv").write_text("x,y,z,class\n4,0,0,Building\n0,0,0,car\n7,0,0,1\n")
    assert counts(tmp_path) == {"1": 1, "ground": 1, "building": 2, "car": 1}
    (tmp_path / "a.las.clicks.csv").unlink()
    (tmp_path / "classes.csv").write_text("id,name\n1,other\n2,ground\n")
    assert counts(tmp_path) == {"other": 2, "ground": 2}
