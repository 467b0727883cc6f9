# A reduced version of `paper` that trains on a CPU. The schedule is much shorter, so the learning rates are higher.
base: paper
steps: 1200
network: {encoder: resnet18, width: 16, memory_channels: 64, memory_slots: 128}
data: {batch: 8, crop_px: 192}
high_density: {steps: 400, rate: 1.0e-4}
optimiser: {rate: 1.0e-3}
keep: last
run: {validations: 0}
