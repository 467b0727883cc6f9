"""Faster construction of timm's VGG networks, whose classifier has 120 million parameters that no encoder uses."""


def omit_vgg_classifier(monkeypatch):
    """Build VGG networks without the classifier's hidden layers. Pretrained weights then cannot be loaded."""
    from torch import nn

    monkeypatch.setattr("timm.models.vgg.ConvMlp", nn.Identity)
