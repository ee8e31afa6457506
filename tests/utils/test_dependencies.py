import sys

import pytest

from fastvar.models.backbones.factory import TimmBackbone
from fastvar.utils import dependencies
from fastvar.utils.errors import UserError


@pytest.mark.parametrize(
    ("torch_version", "ending"),
    [
        ("2.11.0", "torch==2.11.0"),
        ("2.13.0+cpu", f"torch==2.13.0+cpu --extra-index-url {dependencies.TORCH_INDEX_URL}/cpu"),
    ],
)
def test_missing_timm_gives_a_command_that_keeps_torch(monkeypatch, torch_version, ending):
    monkeypatch.setitem(sys.modules, "timm", None)
    monkeypatch.setattr(dependencies, "get_installed_version", {"torch": torch_version}.get)
    with pytest.raises(UserError, match=r"model\.backbone=regnety_002 needs timm") as raised:
        TimmBackbone("regnety_002", 3)
    assert str(raised.value).endswith(f"pip install --upgrade timm torchvision {ending}")
