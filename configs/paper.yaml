# L2HCount in two stages: the low-density branch (MPCount), then the high-density branch. docs/training.md lists this
# recipe's differences from the paper, and the settings that the paper does not specify.
method: l2hcount
epochs: 180
network: {preset: paper, encoder: vgg16_bn}
data:
  batch: 16
  crop_px: 320
  validation_share: 0.2
  sets:
    B: {}
camera: {grey: 0.12, colour: 0.8, blur: 0.5, sharpen: 0.5}
target: {sigma_px: 4, sigma_per_head_px: 0, cut_sigmas: 1.875}  # a 15x15 kernel
hdsm: {share: 0.25, shift_px: 16, blend: 0.5}
hfem: {scales: [3], pooling: [max], truth: mask}
high_density: {start: first_stage, ldcm: frozen, rate: 1.0e-5}  # the peak of a schedule stepped once per epoch
loss: {den: 1, enh: 1, cls: 10, con: 10}
optimiser: {rate: 1.0e-4, schedule: one_cycle, warm_up: 0.3, weight_decay: 1.0e-4}
keep: best
run: {validations: 36}
