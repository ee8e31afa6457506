"""MCN and the flow stream in plain torch.nn, with a fastvar model's weights."""

import torch
import torch.nn.functional as F
from torch import nn

from fastvar.models.backbones.bninception import TAP_MODULE, BNInception
from fastvar.ops.conv_bn_relu import ConvBNReLU


def copy_layer(layer):
    """Return a torch.nn copy of a convolution or linear layer."""
    if isinstance(layer, nn.Linear):
        module = nn.Linear(layer.in_features, layer.out_features)
    else:
        module_class = nn.Conv3d if layer.weight.dim() == 5 else nn.Conv2d
        sizes = layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride, layer.padding
        module = module_class(*sizes, bias=layer.bias is not None)
    module.load_state_dict(layer.state_dict())
    return module


def copy_batch_norm(layer, dims):
    module = (nn.BatchNorm3d if dims == 3 else nn.BatchNorm2d)(layer.num_features)
    module.load_state_dict(layer.state_dict())
    return module


def copy_conv_bn_relu(source):
    return nn.Sequential(copy_layer(source.conv), copy_batch_norm(source.bn, 2), nn.ReLU(inplace=True))


class Inception(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.single = nn.Sequential(copy_conv_bn_relu(source.single_reduce), copy_conv_bn_relu(source.single))
        self.middle = nn.Sequential(copy_conv_bn_relu(source.double_reduce), copy_conv_bn_relu(source.double_1))
        self.last = copy_conv_bn_relu(source.double_2)
        self.point = copy_conv_bn_relu(source.point) if source.point else None
        if source.point:
            pool = nn.AvgPool2d(3, 1, 1) if source.pool == "avg" else nn.MaxPool2d(3, 1, 1)
            self.pool = nn.Sequential(pool, copy_conv_bn_relu(source.pool_proj))
        else:
            self.pool = nn.MaxPool2d(3, 2, ceil_mode=True)

    def forward(self, x):
        middle = self.middle(x)
        branches = [self.single(x), self.last(middle), self.pool(x)]
        return torch.cat([self.point(x), *branches] if self.point else branches, 1), middle


class PlainInception(nn.Module):
    def __init__(self, source):
        super().__init__()
        pool = nn.MaxPool2d(3, 2, ceil_mode=True)
        self.stem = nn.Sequential(
            copy_conv_bn_relu(source.conv1_7x7_s2),
            pool,
            copy_conv_bn_relu(source.conv2_3x3_reduce),
            copy_conv_bn_relu(source.conv2_3x3),
            pool,
        )
        self.inception = nn.ModuleDict({name: Inception(module) for name, module in source.inception.items()})

    def forward(self, x):
        x = self.stem(x)
        for name, module in self.inception.items():
            x, middle = module(x)
            if name == TAP_MODULE:
                tap = middle
        return tap, x


def copy_backbone(source, name):
    if isinstance(source, BNInception):
        return PlainInception(source)
    import timm

    module = timm.create_model(name, features_only=True, out_indices=(2, 4), in_chans=source.conv1.in_channels)
    module.load_state_dict(source.state_dict())
    return module


class Block3D(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.stride = source.stride
        self.body = nn.Sequential(
            copy_layer(source.conv1), copy_batch_norm(source.bn1, 3), nn.ReLU(inplace=True), copy_layer(source.conv2)
        )
        self.bn = copy_batch_norm(source.bn, 3)

    def forward(self, u, a):
        r = self.body(a)
        if self.stride > 1:
            u = F.pad(a[:, :, ::2, ::2, ::2], (0, 0, 0, 0, 0, 0, 0, r.shape[1] - a.shape[1]))
        u = r + u
        return u, F.relu(self.bn(u), inplace=True)


class PlainMCN(nn.Module):
    def __init__(self, source, backbone):
        super().__init__()
        self.backbone = copy_backbone(source.backbone, backbone)
        self.adapter = copy_conv_bn_relu(source.adapter) if isinstance(source.adapter, ConvBNReLU) else nn.Identity()
        stem, *blocks = source.net3d.children()
        self.stem, self.stem_bn = copy_layer(stem.conv2), copy_batch_norm(stem.bn, 3)
        self.blocks = nn.ModuleList(Block3D(block) for block in blocks)
        self.dropout_2d, self.dropout_3d = nn.Dropout(source.dropout_2d.p), nn.Dropout(source.dropout_3d.p)
        self.head = copy_layer(source.head)

    def forward(self, clips):
        videos = clips.shape[:2]
        tap, final = self.backbone(clips.flatten(0, 1))
        u = self.stem(self.adapter(tap).unflatten(0, videos).transpose(1, 2))
        a = F.relu(self.stem_bn(u), inplace=True)
        for block in self.blocks:
            u, a = block(u, a)
        appearance = self.dropout_2d(final.mean((2, 3))).unflatten(0, videos).mean(1)
        return self.head(torch.cat([appearance, self.dropout_3d(a.mean((2, 3, 4)))], 1))


class PlainFlow(nn.Module):
    def __init__(self, source, backbone):
        super().__init__()
        self.backbone = copy_backbone(source.backbone, backbone)
        self.dropout, self.head = nn.Dropout(source.dropout.p), copy_layer(source.head)
        norms = [module for module in self.backbone.modules() if isinstance(module, nn.BatchNorm2d)]
        self.frozen_norms = [layer.requires_grad_(False) for layer in norms[1:]] if source.frozen_norms else []

    def train(self, mode=True):
        super().train(mode)
        for layer in self.frozen_norms:
            layer.eval()
        return self

    def forward(self, clips):
        _, final = self.backbone(clips.flatten(0, 1))
        return self.head(self.dropout(final.mean((2, 3)))).unflatten(0, clips.shape[:2]).mean(1)
