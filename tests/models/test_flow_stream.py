import pytest
import torch

import fastvar
from fastvar.models.flow_stream import flip_and_reverse_flow


@pytest.mark.parametrize("is_flipped", [False, True])
@pytest.mark.parametrize("is_reversed", [False, True])
def test_variant_equals_the_flow_of_the_flipped_or_reversed_video(is_flipped, is_reversed):
    clips = torch.randn(2, 1, 6, 4, 5, generator=torch.Generator().manual_seed(0))
    fields = clips[0, 0].unflatten(0, (3, 2))
    if is_flipped:
        fields = fields.flip(3) * torch.tensor([-1, 1]).view(2, 1, 1)
    if is_reversed:
        fields = -fields.flip(0)
    result = flip_and_reverse_flow(clips, torch.tensor([is_flipped, False]), torch.tensor([is_reversed, False]))
    assert torch.equal(result[0, 0], fields.flatten(0, 1)) and torch.equal(result[1], clips[1])


def test_flow_stream_learns_classes_that_are_variants_of_each_other():
    """A flip swaps left and right. Time reversal swaps those, and up and down."""
    torch.manual_seed(0)
    model = fastvar.create_model("flow", 4, backbone="resnet18", width=0.125, flow_length=1, echoes=True, dropout=0)
    optimizer, labels = torch.optim.Adam(model.parameters(), 0.002), torch.arange(4).repeat(8)

    def make_clips():
        return torch.tensor([[-1, 0], [1, 0], [0, -1], [0, 1]])[labels, None, :, None, None] + torch.randn(
            32, 1, 2, 32, 32
        )

    # At a constant rate, a late loss spike leaves the running statistics behind the weights, depending on rounding.
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    for _ in range(100):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(make_clips()), labels).backward()
        optimizer.step()
        scheduler.step()
    assert model.eval()(make_clips()).softmax(1)[range(32), labels].min() > 0.8
