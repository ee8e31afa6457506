"""The optimizer and its schedule."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from fastvar.config.training import TrainConfig

# Without validation videos, `plateau` decays at these fractions of the training instead.
_FIXED_DECAY_FRACTIONS = (0.6, 0.85)


class Optimizer:
    """A fused optimizer whose learning rates and state stay at fixed addresses on the device, as a CUDA graph needs."""

    def __init__(self, network: nn.Module, config: TrainConfig, device: torch.device) -> None:
        groups = group_parameters(network, config)
        self._lr_multipliers = torch.tensor([multiplier for multiplier, _ in groups], device=device)
        self._learning_rates = self._lr_multipliers * config.lr
        # The CPU's fused kernels copy every gradient that is not contiguous, so they are given dense views.
        self._views = {p: _view_in_memory_order(p.detach(), p) for parameters in groups.values() for p in parameters}
        param_groups = [
            {"params": [self._views[p] for p in parameters], "lr": learning_rate, "weight_decay": decay}
            for learning_rate, ((_, decay), parameters) in zip(self._learning_rates, groups.items(), strict=True)
        ]
        self._optimizer: torch.optim.Optimizer
        if config.optimizer == "sgd":
            self._optimizer = torch.optim.SGD(
                param_groups, momentum=config.momentum, nesterov=config.nesterov, fused=True
            )
        else:
            optimizer_type = torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.Adam
            self._optimizer = optimizer_type(
                param_groups, betas=(config.momentum, 0.999), fused=True, capturable=device.type == "cuda"
            )
            self._optimizer._warned_capturable_if_run_uncaptured = True

        # Allocated now: torch would leave SGD's momentum uninitialized if the very first update were skipped.
        self.state: dict[str, Tensor] = {}
        for name, parameter in network.named_parameters():
            if parameter.requires_grad:
                state = _create_initial_state(parameter, config)
                dense_state = {key: _view_in_memory_order(tensor, parameter) for key, tensor in state.items()}
                self._optimizer.state[self._views[parameter]] = dense_state
                self.state |= {f"{name}.{key}": tensor for key, tensor in state.items()}

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the base `learning_rate`, in place on the device."""
        torch.mul(self._lr_multipliers, learning_rate, out=self._learning_rates)

    def update(self, divisor: Tensor, skip: Tensor) -> None:
        """Apply the gradients divided by `divisor`, unless `skip`. Both are scalars on the device."""
        self._optimizer.grad_scale, self._optimizer.found_inf = divisor, skip.float()  # type: ignore[attr-defined]
        for parameter, view in self._views.items():
            view.grad = None if parameter.grad is None else _view_in_memory_order(parameter.grad, parameter)
        self._optimizer.step()
        for view in self._views.values():
            view.grad = None


def _view_in_memory_order(tensor: Tensor, parameter: Tensor) -> Tensor:
    return tensor.movedim(1, -1) if tensor.dim() > 3 and parameter.stride(1) == 1 else tensor


def _create_initial_state(parameter: Tensor, config: TrainConfig) -> dict[str, Tensor]:
    if config.optimizer == "sgd":
        return {"momentum_buffer": torch.zeros_like(parameter)} if config.momentum else {}
    moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
    return {"step": torch.zeros((), device=parameter.device), **moments}


def group_parameters(network: nn.Module, config: TrainConfig) -> dict[tuple[float, float], list[nn.Parameter]]:
    """Return the trainable parameters of `network`, by (learning rate multiplier, weight decay)."""
    backbone = set(getattr(network, "backbone", nn.Identity()).modules())
    first_convolution = getattr(network, "first_convolution", None)
    groups = defaultdict(list)
    for module in network.modules():
        is_layer = isinstance(module, nn.modules.conv._ConvNd | nn.Linear)
        for name, parameter in module.named_parameters(recurse=False):
            multiplier = config.bias_lr if is_layer and name == "bias" else 1.0
            multiplier *= config.first_convolution_lr if module is first_convolution else 1.0
            multiplier *= config.backbone_lr if module in backbone else 1.0
            if parameter.requires_grad:
                groups[multiplier, config.weight_decay if parameter.dim() > 1 else 0.0].append(parameter)
    return groups


def compute_learning_rate(config: TrainConfig, step_index: int, step_count: int, plateau_count: int | None) -> float:
    """Return the rate of update `step_index` of `step_count`. `plateau_count` is `None` without validation."""
    progress = (step_index + 0.5) / step_count
    if config.schedule == "one_cycle":
        if progress < config.warmup:
            return config.lr * progress / config.warmup
        return config.lr * (1 + math.cos(math.pi * (progress - config.warmup) / (1 - config.warmup))) / 2
    if plateau_count is None:
        plateau_count = sum(progress > fraction for fraction in _FIXED_DECAY_FRACTIONS)
    decay_count = 0 if config.schedule == "steps" else plateau_count
    if config.schedule != "plateau":
        decay_count += step_index // config.decay_steps
    return config.lr * config.decay**decay_count
