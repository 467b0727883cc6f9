# The teacher for edge_b: a ResNet-50 encoder with a decoder of twice the width.
base: edge_b
steps: 6000
network: {encoder: resnet50, width: 192, memory_channels: 64, memory_slots: 128}
optimiser: {rate: 7.0e-4, encoder_rate_share: 0.3}
