"""How the published HoHo tars are laid out: `data/<split>/*.tar`, with members `<order_id>.<pattern>`."""

SPLITS = ("train", "validation", "val", "test")
POSE_FLAG = "pose_only_in_colmap"
WIREFRAME = ("wf_vertices", "wf_edges", "wf_classifications")

# Depth is first, which makes it the main map: hoho2025 projects into its pixels.
VIEWS = {
    **{name: f"{name}_*.png" for name in ("depth", "ade", "gestalt")},
    **{name: f"{name}_*.npy" for name in ("K", "R", "t", POSE_FLAG)},
}
SHARED = {"colmap": "colmap.zip", **{name: f"{name}.npy" for name in WIREFRAME}}
KINDS = {
    **dict.fromkeys(VIEWS, "value/view"),
    **dict.fromkeys(SHARED, "opaque"),
    "depth": "depth/view",
    "ade": "id_map/view/rgb",
    "gestalt": "id_map/view/rgb",
    "K": "intrinsics/view",
    "colmap": "colmap",
}


def split_of(tar: str) -> str | None:
    """The name of the tar's folder, if that is a usual one for a split or lies in `data`."""
    above, folder, _ = ["", "", *tar.split("/")][-3:]
    return folder if folder in SPLITS or above == "data" else None


def order_id(key: str) -> str:
    return key.rpartition("/")[2]
