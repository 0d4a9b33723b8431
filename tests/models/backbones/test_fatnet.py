import pytest
import timm
import torch
from helpers import create_spec, create_tiny_model

from convformer import InputError
from convformer.models.build import build_model


def test_load_pretrained_reads_resnet_weights_from_file(tmp_path):
    expected = timm.create_model("resnet34").state_dict()
    torch.save(expected, tmp_path / "resnet34.pth")
    model = build_model(create_spec("backbone=fatnet", "fix=none", "backbone.depth=1"))
    model.load_pretrained(str(tmp_path / "resnet34.pth"))
    assert all(
        torch.equal(expected[key], value) for key, value in model.resnet.state_dict().items()
    )


def test_load_pretrained_reports_failed_download(monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", raise_connection_error)
    with pytest.raises(InputError, match=r"resnet34\.tv_in1k: no route"):
        create_tiny_model("fatnet", "none").load_pretrained("resnet34.tv_in1k")
