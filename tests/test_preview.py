"""`shardflow preview`: what is drawn, and that users' text stays text."""

import base64
import io
import shutil
from dataclasses import dataclass
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image

import shardflow as sf
from shardflow.codecs import rle
from shardflow.inspecting import cards, lettering
from shardflow.inspecting.colours import PALETTE, ids_of
from shardflow.inspecting.sheet import contact_sheet
from shardflow.shards.writer import Encoded, Sample
from tests.commands import shardflow
from tests.datasets import images, npy, picture, videos, write_dataset
from tests.examples import run_examples

HOSTILE = '<script>alert("猫")</script> & <img src=//x>\x1b'
SIZE, FRAMES = 64, 5


def annotated():
    """Frame t is grey 40 t. It has a masked square at the top left, and a box at the bottom right."""
    inside = np.zeros((SIZE, SIZE), np.uint8)
    inside[4:20, 4:20] = 1
    depth = np.tile(np.arange(SIZE, dtype=np.uint16) * 1000, (SIZE, 1))
    fields = {
        "video": [picture(np.full((SIZE, SIZE, 3), 40 * t, np.uint8)) for t in range(FRAMES)],
        "depth": [picture(depth)] * FRAMES,
        "masks": Encoded("rle", rle.encode([[None, rle.Mask.from_pixels(inside)]] * FRAMES)),
        "boxes": npy(np.float32([[[40, 40, 60, 60], [np.nan] * 4]] * FRAMES)),
    }
    kinds = {"video": "picture/time", "depth": "depth/time", "masks": "masks/time", "boxes": "boxes/time"}
    return Sample(f"key {HOSTILE}", fields, {"caption": HOSTILE}, kinds)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("annotated"), [annotated()])


def card_of(url, *stages, frames=FRAMES):
    pipeline = sf.Pipeline(sf.Shards(url), sf.Decode(), *stages)
    (card,) = cards.make_cards(pipeline, items=1, frames=frames, size=SIZE)
    return card


def greys(strip):
    return [tile.getpixel((32, 30))[0] for tile in strip.tiles]


def test_frames_are_in_order_with_masks_and_boxes_where_the_stages_left_them(url):
    video, depth = card_of(url, sf.StrideSample(3, 2, reverse=1), sf.Augment(sf.HorizontalFlip(p=1))).strips
    assert (greys(video), video.labels) == ([160, 80, 0], ["4", "2", "0"])
    pixels = np.array(video.tiles[1])
    changed = (pixels != 80).any(2)
    assert changed[4:20, 44:60].all() and changed[:30].sum() == 16 * 16
    assert (pixels[4, 50] == PALETTE[1]).all() and (pixels[40:60, 4] == PALETTE[0]).all()
    assert not changed[42:58, 6:22].any()
    far, near, unknown = (depth.tiles[0].getpixel((x, 0)) for x in (0, SIZE - 2, SIZE - 1))
    assert sum(near) > sum(far) > sum(unknown) == 0 and "1,000 (light) to 63,000 (dark)" in depth.title


def test_a_long_clip_is_shown_from_end_to_end_and_views_apart(url):
    video = card_of(url, frames=3).strips[0]
    assert greys(video) == [0, 80, 160] and "3 of 5 frames" in video.title
    strips = card_of(url, sf.Views(2, sf.StrideSample(3))).strips
    assert [strip.title[:8] for strip in strips] == ["video[0]", "depth[0]", "video[1]", "depth[1]"]
    assert all(greys(strip) == [40 * int(label) for label in strip.labels] for strip in strips[::2])


@dataclass
class Record:
    pixels: object
    texts: list


@pytest.mark.parametrize(
    "finish",
    [
        lambda video: video.transpose(0, 1).float(),
        lambda video: video.permute(0, 2, 3, 1).numpy() / 255,
        lambda video: [Image.fromarray(frame.permute(1, 2, 0).numpy()) for frame in video],
    ],
)
def test_what_a_map_makes_of_the_pictures_is_drawn_if_it_differs(url, finish):
    same = card_of(url, sf.Map(lambda item: Record(finish(item["video"]), ["a", "b", "a"])))
    assert [strip.title[:5] for strip in same.strips] == ["video", "depth"]
    assert same.strips[0].title.endswith("before Map(<lambda>)") and same.captions == [("texts[]", "a | b")]
    changed = card_of(url, sf.Map(lambda item: {"input": finish(item["video"].add_(5))}))
    assert greys(changed.strips[0]) == [0, 40, 80, 120, 160]
    assert greys(changed.strips[-1]) == [5, 45, 85, 125, 165]


def test_pil_images_are_drawn_as_their_tensors_would_be(url):
    tensors, turned = card_of(url), card_of(url, sf.ToPIL(), sf.Map(dict))
    assert turned.strips == tensors.strips and "video[]: PIL RGB 64x64 (x5)" in turned.details


def test_kinds_last_through_a_map_that_keeps_the_names(url):
    video, _ = card_of(url, sf.Map(lambda item: item | {"video": (item["video"] / 40 - 2).bfloat16()})).strips
    assert video.title == "video + masks + boxes, 64x64, -2 to 2, stretched"
    assert greys(video) == [0, 64, 128, 191, 255]


@pytest.mark.parametrize(
    ("planes", "ids"),
    [
        ([[[0, 7, 300]]], [0, 7, 300]),
        ([[[0, 1, 0]], [[0, 0, 0]], [[0, 1, 1]]], [0, 1, 3]),
        ([[[3, 250, 255]]] * 3, [0, 1, 1]),
    ],
)
def test_id_maps_masks_by_object_and_lossy_masks(planes, ids):
    assert ids_of(np.array(planes)).tolist() == [ids]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


def test_the_page_holds_its_pictures_and_captions_stay_text(url, tmp_path):
    shardflow("preview", url, "--out", tmp_path / "page.html", "--size", SIZE)
    page, shown = Page(tmp_path / "page.html"), HOSTILE.replace("\x1b", r"\x1b")
    assert "script" not in page.tags and {shown, f"key {shown}"} <= set(page.texts)
    tiles = [base64.b64decode(each.removeprefix("data:image/png;base64,")) for each in page.sources]
    levels = [Image.open(io.BytesIO(tile)).getpixel((32, 30))[0] for tile in tiles]
    assert len(tiles) == 2 * FRAMES and levels[:FRAMES] == [0, 40, 80, 120, 160]


def test_the_sheet_of_a_function_with_arguments(url, tmp_path, monkeypatch):
    source = (
        "import shardflow as sf\ndef make(url): return sf.Loader(sf.Pipeline(sf.Shards(url), sf.Decode()))"
    )
    (tmp_path / "previewed.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert shardflow("preview", "previewed:make", url, "--size", SIZE) == "Drew 1 item in preview.png.\n"
    sheet = np.array(Image.open("preview.png"))
    lefts = [np.flatnonzero((sheet == level).all(2).sum(0) > 30)[0] for level in (40, 80, 120, 160)]
    assert lefts == sorted(lefts) and (sheet == PALETTE[0]).all(2).any()
    with pytest.raises(sf.UsageError, match="cannot call previewed:make: missing a required argument"):
        shardflow("preview", "previewed:make")


def sheet_of(caption):
    letters = lettering.Lettering()
    return contact_sheet("", [cards.Card("key", [("caption", caption)], "", [])], letters), letters.unwritten


def test_a_character_without_a_font_is_spelled_out(monkeypatch):
    monkeypatch.setattr(lettering, "_installed_faces", list)
    assert sheet_of("a 猫") == (sheet_of(r"a \u732b")[0], {"猫"})


@pytest.mark.skipif(not shutil.which("fc-match"), reason="needs fontconfig")
def test_other_scripts_are_written_in_the_systems_fonts():
    (first, unwritten), (second, _) = sheet_of("Ж"), sheet_of("Я")
    assert not unwritten and first != second and first != sheet_of(r"\u0416")[0]


def test_stills_footage_scenes_and_a_bad_sample_in_one_dataset(tmp_path):
    depth = picture(np.full((8, 8), 500, np.uint16))
    kinds = {"depth": "depth/view", "classes": "id_map/view"}
    scene = Sample("scene", {"depth": {"a": depth, "b": depth}, "classes": {"b": depth}}, {}, kinds)
    shardflow("preview", write_dataset(tmp_path / "scenes", [scene]), "--out", tmp_path / "scenes.html")
    assert {"a", "b", "a absent"} <= set(Page(tmp_path / "scenes.html").texts)

    url = write_dataset(tmp_path / "mixed", [*images(2), *videos([30])])
    tar = tmp_path / "mixed" / "00000.tar"
    tar.write_bytes(tar.read_bytes().replace(b"IDAT", b"idat", 1))
    shardflow("preview", url, "--out", tmp_path / "mixed.html", "--frames", 2)
    page = Page(tmp_path / "mixed.html")
    assert len(page.sources) == 3 and "29" in page.texts and any("checksum" in text for text in page.texts)
    with pytest.raises(sf.BadDataError, match="00000"):
        card_of(url)


def test_a_preview_past_the_limit_is_refused(url, monkeypatch):
    monkeypatch.setattr(cards, "_MAX_PIXELS", 2 * FRAMES * SIZE * SIZE - 1)
    with pytest.raises(sf.UsageError, match="lower --items"):
        card_of(url)


def test_the_examples_in_the_docs(tmp_path):
    write_dataset(tmp_path / "dataset", videos([40, 40]))
    names = run_examples("docs/inspecting.md", tmp_path)
    assert names["loader"].stats.items == 4 and isinstance(names["batch"]["video"], torch.Tensor)
