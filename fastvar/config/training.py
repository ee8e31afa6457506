"""The `train.*` and `fusion.*` settings."""

from dataclasses import dataclass
from typing import Literal

from fastvar.config.conversion import AUTO, require_range
from fastvar.utils.errors import UserError


@dataclass
class TrainConfig:
    """How a stream is trained."""

    epochs: int | Literal["auto"] = 50  # number of epochs; `auto` derives it from the data set and the device
    epoch_size: int = 0  # minimum clips per epoch; fewer training videos are repeated, with other augmentations
    balance: bool = False  # repeat the videos of small classes, up to the mean class size of an epoch
    batch_size: int = 16  # videos per weight update, over all devices
    accumulate: int = 1  # micro-batches into which each device splits its part of a batch, to save memory

    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"  # the update rule
    lr: float = 1e-3  # base learning rate
    momentum: float = 0.9  # SGD's momentum, or Adam's first beta
    nesterov: bool = False  # use Nesterov momentum with SGD
    weight_decay: float = 1e-4  # weight decay coefficient; not applied to biases or normalization layers
    clip_norm: float = 50.0  # maximum L2 norm of the gradient; 0 disables clipping
    label_smoothing: float = 0.0  # fraction of the target probability that is spread over all classes

    bias_lr: float = 1.0  # factor on `lr` for the biases of convolutions and linear layers
    first_convolution_lr: float = 1.0  # factor on `lr` for the first convolution
    backbone_lr: float = 1.0  # factor on `lr` for a pretrained backbone

    # the learning rate schedule; `plateau_and_steps` applies the decays of both
    schedule: Literal["plateau", "steps", "plateau_and_steps", "one_cycle"] = "plateau"
    decay: float = 0.1  # `plateau` and `steps`: factor on the learning rate at each decay
    patience: int = 5  # `plateau`: epochs without a new best validation top-1 before a decay
    decay_steps: int = 2000  # `steps`: weight updates between decays
    warmup: float = 0.2  # `one_cycle`: fraction of training over which the learning rate rises
    keep: Literal["best", "last"] = "best"  # the epoch whose weights become the model; `best` is by validation top-1

    sync_bn: bool = False  # compute batch norm statistics over all devices
    cuda_graph: bool = True  # on a GPU, replay the training step from CUDA graphs
    checkpoint_minutes: float = 5.0  # minutes between checkpoints within an epoch

    @property
    def epoch_count(self) -> int:
        """`epochs`, which must have been resolved."""
        if self.epochs == AUTO:
            raise ValueError("train.epochs=auto has not been resolved; call resolve_auto_config")
        return self.epochs

    def validate(self) -> None:
        """Raise `UserError` for an invalid value, or an invalid combination of values."""
        require_range("above 0", "train", self, "epochs", "batch_size", "accumulate", "lr", "patience", "decay_steps")
        require_range("at least 0", "train", self, "epoch_size", "weight_decay", "clip_norm", "checkpoint_minutes")
        require_range("at least 0", "train", self, "bias_lr", "first_convolution_lr", "backbone_lr")
        require_range("at least 0 and below 1", "train", self, "momentum", "label_smoothing", "warmup")
        require_range("above 0 and at most 1", "train", self, "decay")
        if self.accumulate > self.batch_size:
            raise UserError(f"train.accumulate cannot exceed train.batch_size, which is {self.batch_size}")
        if self.nesterov and not self.momentum:
            raise UserError("train.nesterov needs a train.momentum above 0")


@dataclass
class FusionConfig:
    """How the streams' logits are combined."""

    learn: bool = True  # fit the weights on out-of-fold and validation scores; a useless stream gets 0
    # weight of each stream's logits, or the prior mean if learned; empty for equal weights that sum to 1
    weights: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        require_range("at least 0", "fusion", self, "weights")
        if self.weights and not any(self.weights):
            raise UserError("fusion.weights cannot all be 0")
