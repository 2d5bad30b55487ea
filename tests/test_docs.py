"""The pages that have no test file of their own."""

import re

import pytest

from shardflow.codecs.registry import CODECS
from shardflow.training.toy_videos import write_toy_videos
from tests.datasets import videos, write_dataset
from tests.examples import ROOT, run_examples

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["docs/stages.md", "docs/extending.md"])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.setitem(CODECS, "toml", None)  # so that the page's codec is removed again
    write_dataset(tmp_path / "demo/dataset", videos([24] * 6))
    run_examples(page, tmp_path)


def test_the_readme_runs(tmp_path):
    write_toy_videos(tmp_path / "demo/videos")
    names = run_examples("README.md", tmp_path)
    assert names["video"].shape == (16, 8, 3, 224, 224)
    assert (tmp_path / "preview.png").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
