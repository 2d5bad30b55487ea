import numpy as np
import pytest

from shardflow.convert import convert
from shardflow.recipes import hoho_scenes
from tests.scenes import IDS, POINT, publish, scene, zipped

solutions = pytest.importorskip("hoho2025.example_solutions")


@pytest.mark.parametrize("options", [None, {}, {"optimize": True}, {"short_side": 12}], ids=str)
@pytest.mark.parametrize("size", [None, (18, 40)])
def test_hoho2025_reads_the_entries(tmp_path, options, size):
    url = publish(tmp_path / "published", train={"ab12": scene(0) | {"colmap_log.txt": b"unknown"}})
    if options is not None:
        convert("hoho", url, url := tmp_path / "converted", workers=1, **options)
    (entry,) = hoho_scenes(url, split="train", size=size)
    readable = solutions.convert_entry_to_human_readable(entry)
    assert (readable["__key__"], readable["image_ids"]) == ("ab12", IDS)
    assert [readable[name].shape for name in ("K", "R", "t", "wf_vertices", "wf_edges")] == [
        (4, 3, 3), (4, 3, 3), (4, 3), (5, 3), (4, 2),
    ]  # fmt: skip
    depth = np.array(readable["depth"][0])
    _, found, image, projected = solutions.get_sparse_depth(readable["colmap"], IDS[0], depth)
    camera = readable["colmap"].cameras[image.camera_id]
    assert found and (camera.height, camera.width) == depth.shape
    assert projected[0] == pytest.approx(readable["K"][0] @ POINT, abs=0.51)
    vertices, edges = solutions.predict_wireframe(entry)
    assert vertices.shape[1] == 3 and edges


def test_a_real_reconstruction_still_reprojects_after_resizing(tmp_path, corpus):
    folder = corpus / "scenes/kapture-maupertuis/reconstruction"
    archive = zipped({path.name: path.read_text() for path in folder.iterdir()})
    url = publish(tmp_path, train={"a": scene(0) | {"colmap.zip": archive}})
    errors = []
    for size in (None, (270, 640)):
        (entry,) = hoho_scenes(url, size=size)
        model = solutions.convert_entry_to_human_readable(entry)["colmap"]
        model.update_point_3d_errors()
        errors.append(model.compute_mean_reprojection_error())
    assert (model.cameras[1].height, model.cameras[1].width) == (270, 640)
    assert errors[0] / 4.01 < errors[1] < errors[0] / 2.99
