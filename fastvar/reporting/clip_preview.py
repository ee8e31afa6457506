"""An image of augmented training clips, as the training loader yields them."""

from itertools import chain, islice, zip_longest
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from fastvar.config.data import DataConfig
from fastvar.data.loader import ClipLoader
from fastvar.datasets.validation import DatasetScan
from fastvar.optical_flow.visualization import colorize_flow
from fastvar.recipes.config import Config
from fastvar.reporting.images import RgbImage, tile_images
from fastvar.runs.outputs import PREVIEW, PREVIEW_MARKER, validate_output_file
from fastvar.structures.normalization import Normalization
from fastvar.structures.samples import Sample
from fastvar.training.auto_config import resolve_crop
from fastvar.utils.console import print_notice
from fastvar.utils.errors import UserError
from fastvar.utils.files import replace_atomically

MAX_SAMPLES = 12
CAPTION_HEIGHT = 22
_IDENTITY_NORMALIZATION = Normalization((0.0,), (1.0,))


def write_preview(scan: DatasetScan, config: Config, path: Path) -> None:
    """Write to `path` one row per clip and stream of `config`, for clips of as many classes of `scan` as fit."""
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UserError(f"--preview {path}: name a .png or .jpg file")
    validate_output_file("--preview", path, PREVIEW, (sample.path for sample in scan.samples))
    training = [sample for sample in scan.samples if sample.split == "train"] or scan.samples
    samples = _select_samples(training, config.seed)
    strips = {}
    for stream_index, stream in enumerate(config.streams.values()):
        data_config = resolve_crop(stream.data, training)
        loader = ClipLoader(
            samples, data_config, _IDENTITY_NORMALIZATION, training=True, batch_size=1, device="cpu", seed=config.seed
        )
        for batch in loader.iterate_epoch(0):
            for row, clip in zip(batch.indices, batch.clips, strict=True):
                strips[row, stream_index] = _render_strip(clip.numpy(), data_config)
    if not strips:
        raise UserError(f"--preview {path}: no video could be read")
    captions = [f"{sample.class_name or '(unlabelled)'}   {sample.path.name}" for sample in samples]
    image = _stack_rows([(captions[row], strip) for (row, _), strip in sorted(strips.items())])
    png_metadata = PngInfo()
    png_metadata.add_text("Comment", PREVIEW_MARKER)
    with replace_atomically(path) as temporary_path:
        image.save(
            temporary_path, pnginfo=png_metadata, comment=PREVIEW_MARKER
        )  # each format ignores the other's option
    print_notice(f"Wrote {path}")


def _select_samples(samples: list[Sample], seed: int) -> list[Sample]:
    by_class: dict[str, list[Sample]] = {}
    for sample in Random(seed).sample(samples, len(samples)):
        by_class.setdefault(sample.class_name, []).append(sample)
    round_robin = filter(None, chain.from_iterable(zip_longest(*by_class.values())))
    return sorted(islice(round_robin, MAX_SAMPLES), key=lambda sample: sample.class_name)


def _render_strip(clip: np.ndarray, config: DataConfig) -> RgbImage:
    """Render `clip` [N, C, H, W], with values from 0 to 255. A flow stack is shown by its first field."""
    if config.is_flow:
        tiles = [colorize_flow((stack[:2] / 127.5 - 1) * config.flow_bound) for stack in clip]
    else:
        tiles = list(np.rint(clip).astype(np.uint8).transpose(0, 2, 3, 1))
    return tile_images(tiles, len(tiles))


def _stack_rows(rows: list[tuple[str, RgbImage]]) -> Image.Image:
    size = max(strip.shape[1] for _, strip in rows), sum(CAPTION_HEIGHT + len(strip) for _, strip in rows)
    image = Image.new("RGB", size, "white")
    draw, font, top = ImageDraw.Draw(image), ImageFont.load_default(14), 0
    for caption, strip in rows:
        draw.text((2, top + 4), " ".join(caption.splitlines()), "black", font)
        image.paste(Image.fromarray(strip), (0, top + CAPTION_HEIGHT))
        top += CAPTION_HEIGHT + len(strip)
    return image
