"""How the peers decode one JPEG, given as a path or as bytes."""

import io

import torch
from PIL import Image


def pillow(file: bytes | str) -> Image.Image:
    return Image.open(io.BytesIO(file) if isinstance(file, bytes) else file)


def torchvision(file: bytes | str) -> torch.Tensor:
    from torchvision.io import decode_jpeg, read_file

    data = torch.frombuffer(file, dtype=torch.uint8) if isinstance(file, bytes) else read_file(file)
    return decode_jpeg(data, "RGB")


def torchcodec(file: bytes | str) -> torch.Tensor:
    from torchcodec.decoders import decode_jpeg

    return decode_jpeg(file)
