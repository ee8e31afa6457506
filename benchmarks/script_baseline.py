"""What a user would write instead of fastvar: logistic regression on a frozen X-CLIP, through transformers.

    python -m benchmarks.script_baseline DATA [--split N]

DATA has train/CLASS and test/CLASS directories, or UCF101's videos and ucfTrainTestlist. It prints one line of JSON.
"""

import argparse
import json
from pathlib import Path

import av
import numpy as np
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

MODEL_NAME = "microsoft/xclip-base-patch32"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCH_SIZE = 16 if DEVICE.type == "cuda" else 4


def select_fastest_dtype():
    """Return bfloat16 where the device has instructions for it. Emulated, it is slower than float32."""
    if DEVICE.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    return torch.bfloat16 if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else torch.float32


def select_frame_indices(total_count, frame_count):
    return [(2 * index + 1) * total_count // (2 * frame_count) for index in range(frame_count)]


def decode_with_pyav(path, frame_count):
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    images = [frames[index].to_ndarray(format="rgb24") for index in select_frame_indices(len(frames), frame_count)]
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


class ClipDataset(Dataset):
    """uint8 clips [`frame_count`,3,`size`,`size`]: evenly spaced frames, the short side at `size`, the center cut."""

    def __init__(self, paths, frame_count=8, size=224, decode=decode_with_pyav):
        self.paths, self.frame_count, self.size, self.decode = paths, frame_count, size, decode

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        frames, size = self.decode(self.paths[index], self.frame_count), self.size
        height, width = (round(side * size / min(frames.shape[2:])) for side in frames.shape[2:])
        frames = F.interpolate(frames, (height, width), mode="bilinear", antialias=True)
        return frames.narrow(2, (height - size) // 2, size).narrow(3, (width - size) // 2, size).contiguous()


def create_loader(dataset, **options):
    worker_count = min(8, torch.get_num_threads()) if DEVICE.type == "cuda" else 1
    return DataLoader(dataset, BATCH_SIZE, num_workers=worker_count, pin_memory=DEVICE.type == "cuda", **options)


@torch.inference_mode()
def extract_features(embed_clips, loader, dtype):
    """Return float32 [videos,D] on the CPU. `embed_clips` maps normalized clips [B,N,3,H,W] in `dtype` to [B,D]."""
    mean, std = (255 * torch.tensor(values, device=DEVICE)[:, None, None] for values in (MEAN, STD))
    batches = [embed_clips(((clips.to(DEVICE, non_blocking=True) - mean) / std).to(dtype)) for clips in loader]
    return torch.cat(batches).float().cpu()


def embed_videos(paths):
    """Return the mean and the deviation over frames of X-CLIP's pooled output, [len(`paths`),D]."""
    from transformers import XCLIPModel

    dtype = select_fastest_dtype()
    model = XCLIPModel.from_pretrained(MODEL_NAME, dtype=dtype).vision_model.to(DEVICE).eval()

    def embed_clips(clips):
        frames = model(clips.flatten(0, 1)).pooler_output.unflatten(0, clips.shape[:2]).float()
        return torch.cat([frames.mean(1), frames.std(1)], 1)

    return extract_features(embed_clips, create_loader(ClipDataset(paths)), dtype).numpy()


def list_videos(root, part, split):
    """Return the paths of `part`, "train" or "test". Each is in a directory that is named after its class."""
    if (root / part).is_dir():
        return sorted((root / part).glob("*/*"))
    lines = (root / "ucfTrainTestlist" / f"{part}list{split:02}.txt").read_text().splitlines()
    return [root / "videos" / line.split()[0] for line in lines if line.strip()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", type=int, default=1)
    parser.add_argument("--features", type=Path, help="a .npz file that keeps the features for another split")
    args = parser.parse_args()
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    train, test = (list_videos(args.data, part, args.split) for part in ("train", "test"))
    features = dict(np.load(args.features)) if args.features and args.features.exists() else {}
    if new_paths := [str(path) for path in train + test if str(path) not in features]:
        features |= zip(new_paths, embed_videos(new_paths), strict=True)
        if args.features:
            np.savez(args.features, **features)
    train_pair, test_pair = (
        ([features[str(path)] for path in paths], [path.parent.name for path in paths]) for paths in (train, test)
    )
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(*train_pair)
    print(json.dumps({"top1": classifier.score(*test_pair), "videos": len(test)}))


if __name__ == "__main__":
    main()
