"""One model three ways, with the same weights and optimizer: fastvar, vanilla PyTorch and tuned PyTorch."""

import copy
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from benchmarks.plain_htsnet import PlainFlow, PlainMCN
from benchmarks.plain_mdf import PlainMDF
from benchmarks.timing import DEVICE, DTYPE, ON_GPU, measure_peak_bytes
from fastvar.devices.selection import disable_malloc_trimming, use_autocast
from fastvar.models.factory import build_model
from fastvar.ops.core.comparison import compute_relative_error
from fastvar.ops.core.memory_format import to_channels_last
from fastvar.recipes.config import load_config
from fastvar.training.step.train_step import TrainStep

CLASSES = 101
FINE_TUNING = ["train.optimizer=adamw", "model.partial_bn=false", "model.width_3d=0.5"]
STEPS_UNTIL_CAPTURE = 5
MAX_GRADIENT_ERROR = 0.1  # the plain MCN's own float32 and float64 gradients differ by up to 0.03


@dataclass(frozen=True)
class Case:
    config: str
    videos: int
    frames: int
    side: int = 224
    backbone: str = "auto"  # the paper's
    fine_tuning: bool = False  # as the default recipe trains: AdamW, every batch norm, a narrow 3D net
    width: float = 1.0

    def __str__(self):
        backbone = "" if self.backbone == "auto" else f" {self.backbone}"
        return f"{self.config}{backbone}, {self.videos}×{self.frames}×{self.side}²{', fine-tuning' * self.fine_tuning}"


class BoundTrainStep:
    """One weight update per call, on `clips` and `labels` or else on the benchmark's fixed batch."""

    def __init__(self, model, update, clips, labels):
        self.model, self.update, self.clips, self.labels = model, update, clips, labels
        self._initial_weight = model.head.weight.detach().clone()

    def __call__(self, clips=None, labels=None):
        self.update(self.clips if clips is None else clips, self.labels if labels is None else labels)

    def check_weights(self):
        """Assert that the updates so far changed the weights and left them finite."""
        assert all(parameter.isfinite().all() for parameter in self.model.parameters()), "a weight is not finite"
        assert not torch.equal(self.model.head.weight, self._initial_weight), "no update changed head.weight"


class TrainStepBenchmark:
    """Builds the training steps of a `Case`. `kernels` is "fused" or "reference", for the fastvar model."""

    def __init__(self, case, kernels="fused"):
        disable_malloc_trimming()  # as the train command does; the baselines gain from it too
        torch.manual_seed(0)
        self.case = case
        backbone = "bninception" if case.backbone == "auto" and case.config != "mdf" else case.backbone
        settings = [f"model.backbone={backbone}", f"model.width={case.width}", *FINE_TUNING * case.fine_tuning]
        (stream,) = load_config(case.config, settings, allow_unused=True).streams.values()
        self.model_config = stream.model
        self.data_config = replace(stream.data, segments=case.frames, crop=case.side)
        self.train_config = replace(stream.train, batch_size=case.videos, lr=stream.train.lr / 100)
        channels = stream.data.channels
        self.model = build_model(
            stream.model, CLASSES, size=case.side, channels=channels, kernels=kernels, load_pretrained=False
        ).to(DEVICE)
        pixels = torch.randn(case.videos, case.frames, case.side, case.side, channels, device=DEVICE)
        self.clips = pixels.to(DTYPE).movedim(-1, 2)
        self.labels = torch.randint(CLASSES, (case.videos,), device=DEVICE)
        self.vanilla = self._create_plain_model()

    def _create_plain_model(self, form="conv2d"):
        if self.case.config == "mdf":
            return PlainMDF(self.model, form)
        model_class = PlainMCN if self.case.config == "mcn" else PlainFlow
        return model_class(self.model, self.case.backbone).to(DEVICE).train()

    @torch.no_grad()
    def check_logits(self):
        """Assert that the fastvar model and the plain one compute the same function."""
        with use_autocast(DEVICE, DTYPE):
            logits = self.model.eval()(self.clips[:1])
        error = compute_relative_error(logits, self.vanilla.eval()(self.clips[:1].float()))
        assert error < 0.05, f"the relative error of the logits against the plain model is {error:.3g}"
        self.model.train()
        self.vanilla.train()

    def check_gradients(self):
        """Assert that, in float32 training without dropout, both models give their layers' weights the same gradients.

        The two name their parameters differently, so the weights are paired by value.
        """
        weights, gradients = self._compute_weight_gradients(self.model)
        plain_weights, plain_gradients = self._compute_weight_gradients(self.vanilla)
        paired_count = 0
        for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
            for plain_weight, plain_gradient in zip(plain_weights.values(), plain_gradients, strict=True):
                if torch.equal(weight, plain_weight):
                    error = compute_relative_error(gradient, plain_gradient)
                    assert error < MAX_GRADIENT_ERROR, f"the relative error of the gradient of {name} is {error:.3g}"
                    paired_count += weight.numel()
        assert paired_count > 0.9 * sum(weight.numel() for weight in weights.values()), "too few weights were paired"

    def _compute_weight_gradients(self, model):
        for module in model.train().modules():
            if isinstance(module, torch.nn.Dropout):
                module.eval()
        weights = {name: value for name, value in model.named_parameters() if value.requires_grad and value.dim() > 1}
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            loss = F.cross_entropy(model(self.clips[:2, :4].float()), self.labels[:2])
            gradients = torch.autograd.grad(loss, list(weights.values()))
        model.train()
        return weights, gradients

    def create_tuned_model(self, compiled):
        """Return the plain model in channels-last layout, under torch.compile if `compiled`."""
        model = self._create_plain_model("shifts" if compiled else "conv2d")
        for parameter in model.parameters():
            if parameter.dim() > 3:
                parameter.data = to_channels_last(parameter.data)
        return torch.compile(model, dynamic=False) if compiled else model

    def create_vanilla_step(self):
        """Return the step in float32 with PyTorch's default layout and optimizer."""
        return self._create_plain_step(self.vanilla, self.clips.float().contiguous(), tuned=False)

    def create_tuned_step(self, compiled):
        """Return the step with mixed precision, channels-last and a fused optimizer, ready for `wrap_in_cuda_graph`."""
        return self._create_plain_step(self.create_tuned_model(compiled), self.clips, tuned=True)

    def _create_plain_step(self, model, clips, tuned):
        config = self.train_config
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        options = {"lr": config.lr, "weight_decay": config.weight_decay, "fused": tuned or None}
        if config.optimizer == "sgd":
            optimizer = torch.optim.SGD(parameters, momentum=config.momentum, **options)
        else:
            optimizer_class = torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.Adam
            optimizer = optimizer_class(parameters, capturable=tuned and ON_GPU, **options)

        def update(clips, labels):
            with use_autocast(DEVICE, DTYPE if tuned else torch.float32):
                loss = F.cross_entropy(model(clips), labels)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, config.clip_norm)
            optimizer.step()
            optimizer.zero_grad()

        return BoundTrainStep(model, update, clips, self.labels)

    def create_fastvar_step(self, cuda_graph=True):
        """Return the `TrainStep` that the train command uses, on a copy of the model."""
        model = copy.deepcopy(self.model)
        update = TrainStep(model, replace(self.train_config, cuda_graph=cuda_graph), DEVICE, DTYPE)
        return BoundTrainStep(model, update, self.clips, self.labels)

    @staticmethod
    def warm_up(fastvar_step):
        """Call `fastvar_step` until it has tuned its kernels and captured its CUDA graph."""
        for _ in range(STEPS_UNTIL_CAPTURE if ON_GPU else 0):
            fastvar_step()

    def get_state_bytes(self):
        """Return the size of the weights and the optimizer's state."""
        return (2 if self.train_config.optimizer == "sgd" else 3) * self.get_weight_bytes()

    def get_weight_bytes(self):
        return sum(parameter.nbytes for parameter in self.model.parameters())

    def measure_peak_bytes(self, eager_step):
        eager_step()
        return self.get_state_bytes() + measure_peak_bytes(eager_step)
