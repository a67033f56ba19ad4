import re

import pytest
from builds import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if b"```python" in p.read_bytes()], ids=lambda page: page.stem
)
def test_the_snippets_run(page, trained, drawn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "RUN").symlink_to(trained)
    for name in ("ann.jpg", "bob.jpg"):
        (tmp_path / name).symlink_to(next(drawn.glob("val/*/*.jpg")))
    snippets = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    for snippet in snippets:
        names = {}
        exec(snippet, names)
        assert names["loss"].isfinite() if "loss" in names else names["similarity"] > 0.999


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_to_sections_lead_somewhere(page):
    for name, section in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text("utf-8")):
        titles = re.findall(
            r"^#+ (.*)", (page.parent / name if name else page).read_text("utf-8"), re.M
        )
        assert section in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
