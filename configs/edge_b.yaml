# The paper's task with the edge network: train on ShanghaiTech B alone, and count dense crowds.
# Downscaling and HDSM simulate the dense images that B lacks. To distil, set teacher to a checkpoint from teacher_b.
method: count
steps: 10000
data:
  batch: 32
  crop_px: 384
  zoom: [0.35, 1.4]
  aspect: 1.2
  paste: 0.4
  sets:
    B: {}
camera:
  grey: 0.15
  fog: 0.05
  motion_blur: 0.1
  colour: 0.8
  blur: 0.15
  low_resolution: 0.2
  dim: 0.1
  noise: 0.2
  sharpen: 0.1
  blocks: 0.4
hdsm: {share: 0.25}
optimiser: {rate: 1.0e-3, weight_decay: 0.02, warm_up: 0.05, clip_norm: 10, average: 0.99}
