import io
from functools import partial
from pathlib import Path

import torch

from benchmarks import clip, labelled, peers
from benchmarks.footage import frames_of, videos, write_h264

TITLE = "Clips from H.264: 8 frames at stride 4 from 640x360 files with x264's defaults, letterboxed to 224"
TARGETS = {"shardflow": 2, "shardflow --optimize": 10}


def prepare(corpus: Path, folder: Path) -> None:
    for label, path in enumerate(videos(corpus)):
        write_h264(folder / f"distinct/{label}/video.mp4", frames_of(path, (360, 640)))
    labelled.convert_all("videos", folder, copies=16, optimised_copies=100)


def with_torchcodec(files, fixed):
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize

    decoder = VideoDecoder(files[0], seek_mode="approximate", transforms=[Resize(clip.CONTENT)])
    return clip.padded(decoder.get_frames_at(clip.draw(len(decoder), fixed)).data)


def with_torchcodec_and_torchvision(files, fixed):
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(files[0], seek_mode="approximate")
    return clip.padded(clip.resized(decoder.get_frames_at(clip.draw(len(decoder), fixed)).data))


def with_energon(files, fixed):
    from megatron.energon.av import AVDecoder

    decoder = AVDecoder(io.BytesIO(files[0]))
    frames = clip.draw(decoder.get_video_duration(get_frame_count=True)[1], fixed)
    clips, _ = decoder.get_video_clips([(at, at) for at in frames], "frames", clip.CONTENT[::-1])
    return clip.padded(torch.cat(clips))


def with_spdl(files, fixed):
    import spdl.io

    packets = spdl.io.demux_video(files[0])
    frames = clip.draw(len(packets), fixed)
    return spdl.io.sample_decode_video(packets, frames, filter_desc=clip.FFMPEG_LETTERBOX)


peer = partial(labelled.peer, batch=clip.BATCH)
CONTENDERS = labelled.ours(clip.stages, clip.BATCH) | {
    "webdataset + torchcodec": peer(peers.webdataset, with_torchcodec),
    "loose files + torchcodec": peer(peers.loose_files, with_torchcodec),
    "loose files + torchcodec + torchvision": peer(peers.loose_files, with_torchcodec_and_torchvision),
    "Energon": peer(peers.energon, with_energon),
    "LitData + torchcodec": peer(peers.litdata, with_torchcodec),
    "SPDL": peer(peers.spdl, with_spdl),
    "torchcodec on optimised files": peer(peers.loose_files, with_torchcodec, subfolder="optimised"),
    "SPDL on optimised files": peer(peers.spdl, with_spdl, subfolder="optimised"),
}
count = labelled.count
check = partial(labelled.check_agreement, CONTENDERS)
