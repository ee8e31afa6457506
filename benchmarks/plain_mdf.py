"""MDF from torch.nn alone, with the weights of a fastvar model."""

import torch
import torch.nn.functional as F
from torch import nn

from fastvar.ops.md3d import split_filters


def copy_weights(module, source):
    module.load_state_dict(source.state_dict())
    return module


def copy_convolution(source, stride=None):
    module_class = nn.Conv2d if source.weight.dim() == 4 else nn.Conv3d
    shape = source.in_channels, source.out_channels, source.kernel_size, stride or source.stride, source.padding
    return copy_weights(module_class(*shape, bias=source.bias is not None), source)


def copy_conv_bn(conv, norm, stride=None):
    return nn.Sequential(copy_convolution(conv, stride), copy_weights(nn.BatchNorm2d(conv.out_channels), norm))


def copy_linear(source):
    return copy_weights(nn.Linear(source.in_features, source.out_features, source.bias is not None), source)


class PlainMD3DCNN(nn.Module):
    """Frames [B·T,C,H,W] -> steps [B·(T−1),3C,H,W], in one of the forms that a user might try.

    "conv3d" is five grouped Conv3d, as in the paper. "conv2d" uses depthwise 2D convolutions, which have far better
    kernels, and takes time as the height of an image. "shifts" is sums of shifted slices, for torch.compile to fuse.
    """

    FORMS = ("conv3d", "conv2d", "shifts")

    def __init__(self, source, form="conv2d"):
        super().__init__()
        self.form = form
        filters = split_filters(source.weight.detach())
        self.filters = nn.ParameterList((k if form == "conv3d" else k.flatten(1)).contiguous().clone() for k in filters)

    def forward(self, x, clips):
        k1, *pairs = self.filters
        parts = [self.filter_time(x, k1, clips)]
        for spatial, temporal in zip(pairs[::2], pairs[1::2], strict=True):
            parts.append(self.filter_time(self.filter_space(x, spatial, clips), temporal, clips))
        return torch.cat(parts, dim=1)

    def filter_space(self, x, k, clips):
        channels, height, width = x.shape[1:]
        if self.form == "conv3d":
            volume = x.unflatten(0, (clips, -1)).transpose(1, 2)
            return F.conv3d(volume, k, padding=(0, 1, 1), groups=channels).transpose(1, 2).flatten(0, 1)
        if self.form == "conv2d":
            return F.conv2d(x, k.view(-1, 1, 3, 3), padding=1, groups=channels)
        padded, k = F.pad(x, (1, 1, 1, 1)), k.to(x.dtype)[:, :, None, None]
        return sum(k[:, 3 * p + q] * padded[:, :, p : p + height, q : q + width] for p in range(3) for q in range(3))

    def filter_time(self, x, k, clips):
        video = x.unflatten(0, (clips, -1))
        if self.form == "conv3d":
            y = F.conv3d(video.transpose(1, 2), k, padding=(1, 0, 0), groups=len(k))
            return y[:, :, :-1].transpose(1, 2).flatten(0, 1)
        if self.form == "conv2d":
            y = F.conv2d(video.transpose(1, 2).flatten(3), k.view(-1, 1, 3, 1), padding=(1, 0), groups=len(k))
            return y[:, :, :-1].unflatten(3, x.shape[2:]).transpose(1, 2).flatten(0, 1)
        padded, k = F.pad(video, (0, 0, 0, 0, 0, 0, 1, 0)), k.to(x.dtype)[:, :, None, None]
        return (k[:, 0] * padded[:, :-2] + k[:, 1] * padded[:, 1:-1] + k[:, 2] * padded[:, 2:]).flatten(0, 1)


class Block(nn.Module):
    def __init__(self, source, shortcut):
        super().__init__()
        first, second = copy_conv_bn(source.conv1, source.norm1), copy_conv_bn(source.conv2, source.norm2)
        self.body = nn.Sequential(first, nn.ReLU(inplace=True), second)
        self.shortcut = shortcut

    def forward(self, x):
        return F.relu(self.body(x) + self.shortcut(x), inplace=True)


class Level(nn.Module):
    def __init__(self, source, form):
        super().__init__()
        reduces = isinstance(source.reduction, nn.Conv2d)
        self.reduction = nn.Sequential(
            *([copy_convolution(source.reduction), nn.ReLU(inplace=True)] if reduces else [])
        )
        self.md3d = PlainMD3DCNN(source.md3d, form)
        self.blocks = nn.Sequential(
            Block(source.block1, copy_conv_bn(source.shortcut, source.shortcut_norm, source.stride))
        )
        if source.block2:
            self.blocks.append(Block(source.block2, nn.Identity()))

    def forward(self, tap, previous_motion, clips):
        motion = self.md3d(self.reduction(tap), clips)
        return self.blocks(motion if previous_motion is None else torch.cat([motion, previous_motion], dim=1))


class LSTMs(nn.Module):
    """Inputs are projected for all steps at once, and the LSTMs of a layer take each step together."""

    def __init__(self, source):
        super().__init__()
        self.projections = nn.ModuleList(map(copy_linear, source.projections))
        self.recurrent, self.gain, self.shift = (
            nn.Parameter(value.detach().clone())
            for value in (source.recurrent.flatten(1, 2), source.gain, source.shift)
        )

    def forward(self, *sequences):
        projected = torch.stack([project(x) for project, x in zip(self.projections, sequences, strict=True)])
        units = self.gain.shape[-1]
        gain, shift = self.gain[:, None], self.shift[:, None]
        h = c = self.gain.new_zeros(*projected.shape[:2], units)
        states = []
        for step in projected.unbind(2):
            gates = F.layer_norm(torch.baddbmm(step, h, self.recurrent.mT).unflatten(-1, (4, units)), (units,))
            i, f, g, o = torch.addcmul(shift[:, :, :4], gates, gain[:, :, :4]).unbind(2)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * torch.addcmul(shift[:, :, 4], F.layer_norm(c, (units,)), gain[:, :, 4]).tanh()
            states.append(h)
        return torch.stack(states).permute(2, 0, 1, 3).flatten(2)


class PlainMDF(nn.Module):
    """For a model with the VGG-16 backbone and all four first-layer LSTMs. `form` is PlainMD3DCNN's."""

    def __init__(self, model, form="conv2d"):
        super().__init__()
        self.stages = nn.ModuleList([nn.Sequential()])
        for conv in model.backbone.features.values():
            self.stages[-1].extend([copy_convolution(conv), nn.ReLU(inplace=True)])
            if conv.pool:
                self.stages[-1].append(nn.MaxPool2d(2))
                self.stages.append(nn.Sequential())
        self.levels = nn.ModuleList(Level(level, form) for level in model.levels)
        self.fusion = copy_convolution(model.fusion)
        self.keys, self.scores = copy_convolution(model.attention_keys), copy_linear(model.attention_scores)
        self.f6 = nn.Sequential(copy_linear(model.f6[0]), nn.ReLU(inplace=True), nn.Dropout(model.f6[2].p))
        self.f7 = nn.Sequential(copy_linear(model.f7[0]), nn.ReLU(inplace=True))
        self.lstms, self.last_lstm = LSTMs(model.lstms), LSTMs(model.last_lstm)
        self.dropout = nn.Dropout(model.dropout.p)
        self.head = copy_linear(model.head)
        self.to(model.head.weight.device).train(model.training)

    def forward(self, clips):
        clip_count = clips.shape[0]
        x, motion = clips.flatten(0, 1), None
        for stage, level in zip(self.stages, self.levels, strict=True):
            x = stage(x)
            motion = level(x, motion, clip_count)
        appearance = x.unflatten(0, (clip_count, -1))[:, 1:].flatten(0, 1)
        stack = torch.cat([appearance, motion], dim=1).unflatten(0, (clip_count, -1)).transpose(1, 2)
        z = F.max_pool2d(F.relu(self.fusion(stack), inplace=True).transpose(1, 2).flatten(0, 1), 2)
        weights = self.scores(F.relu(self.keys(z)).movedim(1, -1)).flatten(1).softmax(1)
        p = (F.avg_pool2d(appearance, 2).flatten(2) * weights[:, None]).sum(2)
        z = z.flatten(1)
        states = self.lstms(*(v.unflatten(0, (clip_count, -1)) for v in (z, self.f6(z), p, self.f7(p))))
        return self.head(self.dropout(self.last_lstm(self.dropout(states))[:, -1]))
