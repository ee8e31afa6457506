"""Fine-tuning of a video encoder, which starts from the linear probe and replaces it only if it validates better."""

import copy
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import IO, Any, cast

import torch
from torch import Tensor, nn

from fastvar.config.conversion import AUTO
from fastvar.config.training import TrainConfig
from fastvar.data.batch import Batch, render_clips
from fastvar.data.loader import ClipLoader
from fastvar.data.samplers import get_clips_shape, list_epoch_batches
from fastvar.devices.selection import select_dtype
from fastvar.inference.feature_cache import compute_backbone_checksum
from fastvar.inference.scoring import iterate_test_batches
from fastvar.inference.scoring_graphs import release_graphs
from fastvar.metrics.scores import Scores
from fastvar.models.encoder_probe import EncoderProbe, UpperLayers
from fastvar.models.encoders.base import FusedEncoder
from fastvar.runs.checkpoint import read_checkpoint
from fastvar.streams.stream import Stream
from fastvar.structures.samples import Dataset, Problem, Sample
from fastvar.training.auto_config import list_epoch_samples
from fastvar.training.gradient_trainer import GradientTrainer
from fastvar.training.linear_probe import LinearProbeTrainer
from fastvar.training.ridge import fit_ridge
from fastvar.training.runtime import Runtime
from fastvar.training.step.train_step import TrainStep
from fastvar.training.stream_trainer import FitResult, Trainer
from fastvar.utils.console import print_notice
from fastvar.utils.errors import UserError
from fastvar.utils.serialization import add_prefix, select_by_prefix

CPU_BLOCK_COUNT = 2
_BYTES_PER_PARAMETER = 20  # its float32 value, gradient and two moments, and two 16-bit copies
_BYTES_PER_ACTIVATION = 64  # stored for the backward pass, for each element of a block's output
_GPU_MEMORY_FRACTION = 0.4  # a CUDA graph and the eager steps each need their own activations


class FinetuneTrainer(Trainer):
    """Fits the linear head, then trains it together with the encoder. The stream's network stays frozen throughout."""

    @classmethod
    def describe_plan(cls, stream: Stream, config: TrainConfig, dataset: Dataset) -> str:
        return f"a linear head, then fine-tuning of {GradientTrainer.describe_plan(stream, config, dataset)}"

    def fit_stream(self) -> FitResult:
        runtime, network = self.runtime, self.stream.network
        arguments = self.name, self.stream, self.config, self.seed, self.dataset, self.run
        probe_trainer = LinearProbeTrainer(*arguments, runtime)
        if not self.dataset.val:
            self._print_notice("has no validation videos to check fine-tuning on, so it keeps the linear head")
            return probe_trainer.fit_stream()
        with ExitStack() as stack:
            features, scores, _ = probe_trainer.fit_head(probe_trainer.open_progress(stack))
        probe_state = {name: tensor.to("cpu", copy=True) for name, tensor in network.state_dict().items()}
        top1, loss = self._fit_initial_head(features, scores)
        if runtime.device.type == "cuda":
            runtime = replace(runtime, dtype=select_dtype(runtime.device, amp=True))
        with tempfile.TemporaryFile(dir=self.run.path) as activation_file:
            trainer = _EncoderTrainer(activation_file, *arguments, runtime)
            if not trainer.writer.path.exists():
                trainer.train_state.best_top1, trainer.train_state.best_loss = top1, loss
            trainer.train_state.skipped |= probe_trainer.train_state.skipped
            self._print_notice(f"has a validation top-1 of {top1:.1%} with the linear head")
            result = trainer.fit_stream()
        if trainer.best_weights:
            return result
        self._print_notice("keeps the linear head, because no epoch of fine-tuning validated better")
        network.load_state_dict(probe_state)
        result.train_state.best_epoch = 0
        return replace(result, held_out_scores=scores, features=features)

    def _fit_initial_head(self, features: Tensor, scores: Scores) -> tuple[float, float]:
        """Fit the head without the validation videos, and return the validation top-1 and loss that an epoch must beat.

        They are this head's or the probe's out-of-fold ones, whichever are better.
        """
        validation_samples = set(self.dataset.val)
        count = sum(sample not in validation_samples for sample in scores.samples)
        weight, bias, _ = self.group.run_on_main_process(
            lambda: fit_ridge(
                features[:count], scores.samples[:count], scores.classes, block_priors=self.stream.network.block_priors
            )
        )
        self.stream.network.head.load_state_dict({"weight": weight, "bias": bias})
        probe_scores = scores.select_rows(range(count, len(features)))
        logits = nn.functional.linear(features[count:].double(), weight.double(), bias.double()).float().numpy()
        best = max(probe_scores, replace(probe_scores, logits=logits), key=lambda part: (part.top1, -part.loss))
        return best.top1, best.loss

    def _print_notice(self, text: str) -> None:
        if self.group.is_main_process:
            print_notice(f"{self.name} {text}.")


class _EncoderTrainer(GradientTrainer):
    """Trains float32 copies of the head and of some encoder weights, and validates them in the stream's network."""

    def __init__(self, activation_file: IO[bytes], *arguments: Any) -> None:
        self._activation_file = activation_file
        super().__init__(*arguments)

    def _create_state_tensors(self) -> None:
        network = cast(EncoderProbe, self.stream.network)
        self._trained_names = self._list_trained_names(network)
        self._checksum = compute_backbone_checksum(network)
        self._stored_checksum = torch.tensor(list(self._checksum.encode()), dtype=torch.uint8)
        parameters = {
            id(parameter): nn.Parameter(parameter.detach().to(torch.float32, copy=True))
            if name in self._trained_names
            else parameter
            for name, parameter in network.named_parameters()
        }
        module: nn.Module = copy.deepcopy(network, parameters)
        self._upper_layers = None
        if self.runtime.device.type == "cpu" and isinstance(network.backbone, FusedEncoder):
            _, frame_count, height, width, channels = get_clips_shape(self.stream.data)
            self._upper_layers = UpperLayers.split_network(module, (frame_count, channels, height, width))
        if self.runtime.device.type == "cuda":
            self.config = replace(self.config, accumulate=self._compute_accumulate(module))
        module = self._upper_layers or module
        self.step = TrainStep(module, self.config, self.runtime.device, self.runtime.dtype, self.group)

    def _list_trained_names(self, network: EncoderProbe) -> list[str]:
        """Return the names of the parameters to train. A resumed run keeps them on any device."""
        if self.writer.path.exists():
            return list(select_by_prefix("network", read_checkpoint(self.writer.path)[0]))
        blocks = network.backbone.list_blocks()
        block_count: Any = getattr(self.stream.model, "trained_blocks", AUTO)
        if block_count == AUTO:
            block_count = CPU_BLOCK_COUNT if self.runtime.device.type == "cpu" else len(blocks)
        modules = [network.head, *([network.backbone] if block_count >= len(blocks) else blocks[-block_count:])]
        parameters = {parameter for module in modules for parameter in module.parameters()}
        return [name for name, parameter in network.named_parameters() if parameter in parameters]

    @torch.no_grad()
    def _compute_accumulate(self, module: nn.Module) -> int:
        """Return the fewest micro-batches, and at least `train.accumulate`, whose activations fit the GPU's memory."""
        encoder, device = cast(EncoderProbe, module).backbone, self.runtime.device
        _, frame_count, height, width, channels = get_clips_shape(self.stream.data, training=True)
        clips = torch.zeros(1, frame_count, channels, height, width, device=device)
        tokens = encoder(cast(EncoderProbe, module).framing(clips))[-1].patches
        blocks = [block for block in encoder.list_blocks() if any(p.requires_grad for p in block.parameters())]
        clip_bytes = _BYTES_PER_ACTIVATION * tokens.numel() * max(1, len(blocks))
        state_bytes = _BYTES_PER_PARAMETER * sum(p.numel() for p in module.parameters() if p.requires_grad)
        available_bytes = _GPU_MEMORY_FRACTION * (torch.cuda.mem_get_info(device)[1] - state_bytes)
        clip_count = -(-self.config.batch_size // self.group.size)
        return max(self.config.accumulate, -(-clip_count // max(1, int(available_bytes // clip_bytes))))

    def _get_weights(self) -> dict[str, Tensor]:
        state = self.step.network.state_dict()
        return {name: state[name] for name in self._trained_names if name in state}

    def _get_state_tensors(self) -> dict[str, Tensor]:
        state = {name: tensor for name, tensor in self.step.get_state().items() if not name.startswith("network.")}
        return state | add_prefix("network", self._get_weights()) | {"encoder.checksum": self._stored_checksum}

    def _load_weights(self, weights: dict[str, Tensor]) -> None:
        release_graphs(self.stream.network)
        self.stream.network.load_state_dict(weights, strict=False)

    def _create_loader(self) -> ClipLoader:
        if self._upper_layers is None:
            return super()._create_loader()
        stream = replace(self.stream, data=replace(self.stream.data, test_views=1))
        samples = list_epoch_samples(self.dataset.train, self.config)
        arguments = samples, self.config.batch_size, self.seed, self.runtime, self._activation_file
        return cast(ClipLoader, _ActivationLoader(stream, self._upper_layers, *arguments))

    def _get_validation_input(self) -> tuple[Stream, torch.dtype]:
        return self.stream, torch.float32  # as in the final scoring, and as the linear head was validated

    def _resume(self) -> None:
        if bytes(self._stored_checksum.tolist()) != self._checksum.encode():
            raise UserError(
                f"the weights of model.backbone have changed since {self.writer.path} was written; "
                "restore them, or choose another --out"
            )
        super()._resume()

    def _finalize_weights(self) -> None:
        super()._finalize_weights()
        self._load_weights(self._get_weights())


class _ActivationLoader:
    """Like a training `ClipLoader`, but yields the input of `upper_layers` for each sample's test view.

    That is computed at its first use, and kept in `file` as float16.
    """

    def __init__(
        self,
        stream: Stream,
        upper_layers: UpperLayers,
        samples: Sequence[Sample],
        batch_size: int,
        seed: int,
        runtime: Runtime,
        file: IO[bytes],
    ) -> None:
        self.samples, self.batch_size = samples, batch_size
        self._stream, self._upper_layers, self._seed, self._group = stream, upper_layers, seed, runtime.group
        self._file = file
        self._offsets: dict[Sample, int] = {}
        self._shape = torch.Size([0])

    def __len__(self) -> int:
        return -(-len(self.samples) // self.batch_size)

    def iterate_epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        """See `ClipLoader.iterate_epoch`."""
        shard = self._group.rank, self._group.size
        for indices in list_epoch_batches(len(self.samples), self.batch_size, *shard, (self._seed, epoch))[start:]:
            problems = self._store_activations([self.samples[index] for index in indices])
            indices = [index for index in indices if self.samples[index] in self._offsets]
            activations = torch.empty(len(indices), *self._shape, dtype=torch.float16)
            for row, index in zip(activations.numpy(), indices, strict=True):
                os.preadv(self._file.fileno(), [row], self._offsets[self.samples[index]])
            labels = torch.tensor([self.samples[index].label for index in indices], dtype=torch.int64)
            yield Batch(activations.float(), labels, indices, problems)

    def _store_activations(self, samples: list[Sample]) -> list[Problem]:
        """Append the activations of those `samples` that the file lacks, and return the unreadable ones."""
        samples = [sample for sample in dict.fromkeys(samples) if sample not in self._offsets]
        all_problems: list[Problem] = []
        for (clips,), indices, problems in iterate_test_batches([self._stream], samples) if samples else ():
            all_problems += problems.values()
            for index, clip in zip(indices, render_clips(clips), strict=True):
                activations = self._upper_layers.compute_input(clip[None])[0].half().contiguous()
                self._offsets[samples[index]], self._shape = self._file.tell(), activations.shape
                self._file.write(activations.numpy().data)
        self._file.flush()
        return all_problems
