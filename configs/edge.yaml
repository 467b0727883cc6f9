# The `edge` model, from an ImageNet encoder unless `init` is set. If --data is one data set, only that set is used.
# train.label writes the labels of `pedestrians`, `events` and `night`, and train.data.synthetic generates `textures`.
# `brt` is used only for validation.
method: count
steps: 40000
data:
  batch: 32
  crop_px: 448
  zoom: [0.5, 2.0]
  aspect: 1.3
  unscaled: 0.3
  tilt: 0.06
  paste: 0.1
  sets:
    jhu: {weight: 0.29, zoom: [0.55, 1.5], on_heads: 0.3, validation_images: 40, camera: {blur: 0.02, low_resolution: 0.03, motion_blur: 0.03}}
    dense_crowds: {of: jhu, min_people: 500, weight: 0.045, zoom: [0.7, 2.1], on_heads: 0.5}
    tiny_crowds: {of: jhu, min_people: 200, weight: 0.015, zoom: [0.4, 0.7], on_heads: 0.5, camera: {grey: 0.6}}
    soft_crowds: {of: jhu, min_people: 200, weight: 0.02, zoom: [0.6, 1.4], on_heads: 0.5, camera: {grey: 0.7, low_resolution: 1}}
    A: {weight: 0.085, zoom: [0.65, 2.1], on_heads: 0.2, validation_images: 0}
    B: {weight: 0.16, zoom: [0.5, 1.7], on_heads: 0.4, validation_images: 40}
    night_streets: {of: B, weight: 0.012, zoom: [0.5, 1.2], on_heads: 0.8, camera: {dim: 1}}
    simulated_crowds: {of: B, weight: 0.004, zoom: [0.35, 0.9], on_heads: 1, hdsm: 1}
    pedestrians: {weight: 0.13, zoom: [0.65, 1.7], on_heads: 0.25, validation_images: 0}
    events: {weight: 0.03, zoom: [0.55, 1.6], on_heads: 0.3, validation_images: 0}
    night: {weight: 0.008, zoom: [0.7, 1.8], on_heads: 0.4, validation_images: 0}
    lectures: {weight: 0.025, zoom: [0.5, 1.5], on_heads: 0.3, validation_images: 0}
    helmets: {weight: 0.015, zoom: [0.6, 1.6], on_heads: 0.5, validation_images: 0}
    people: {weight: 0.01, zoom: [0.6, 1.5], on_heads: 1, validation_images: 0}
    single: {weight: 0.08, zoom: [0.7, 1.8], on_heads: 0.15, validation_images: 0}
    empty: {weight: 0.085, zoom: [0.8, 2.5], validation_images: 0}
    soft_empty: {of: empty, weight: 0.008, zoom: [0.9, 2.2], camera: {grey: 0.5, backlight: 0.3, low_resolution: 0.8}}
    night_empty: {of: empty, weight: 0.008, zoom: [0.9, 2.2], camera: {dim: 1}}
    rooms: {weight: 0.02, zoom: [0.5, 1.4], validation_images: 0}
    things: {weight: 0.025, zoom: [0.7, 2.0], validation_images: 0}
    patterns: {weight: 0.04, zoom: [0.7, 2.8], validation_images: 0, camera: {grey: 0.3, backlight: 0.15, low_resolution: 0.25}}
    textures: {weight: 0.025, zoom: [0.85, 2.0], validation_images: 0}
    brt: {weight: 0, images: 1, validation_images: 72}
camera:
  grey: 0.12
  backlight: 0.04
  shade: 0.04
  fog: 0.03
  motion_blur: 0.08
  colour: 0.6
  blur: 0.07
  low_resolution: 0.1
  dim: 0.06
  noise: 0.1
  sharpen: 0.05
  blocks: 0.2
loss: {count: 1.0, phantom: 0.6}
optimiser: {rate: 1.5e-3, encoder_rate_share: 0.7, weight_decay: 0.05, warm_up: 0.03, clip_norm: 10, average: 0.999}
run: {validations: 5}
