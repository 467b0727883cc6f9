# The network that labels the unlabelled images for `edge` and `large`: DINOv2-B, trained on labelled sets only.
base: large
steps: 6000
network: {transformer: vit_base_patch14_dinov2.lvd142m, width: 192}
data:
  batch: 48
  sets:
    jhu: {weight: 0.4, zoom: [0.55, 2.0], on_heads: 0.7, validation_images: 40}
    A: {weight: 0.08, zoom: [0.7, 2.0], on_heads: 0.3, validation_images: 0}
    B: {weight: 0.22, zoom: [0.55, 1.9], on_heads: 0.6, validation_images: 40}
    lectures: {weight: 0.04, zoom: [0.6, 1.6], on_heads: 0.5, validation_images: 0}
    helmets: {weight: 0.06, zoom: [0.7, 2.0], on_heads: 0.6, validation_images: 0}
    people: {weight: 0.04, zoom: [0.7, 1.6], on_heads: 1, validation_images: 0}
    single: {weight: 0.08, zoom: [0.6, 1.6], on_heads: 0.6, validation_images: 0}
    empty: {weight: 0.035, zoom: [0.9, 2.5], validation_images: 0}
    things: {weight: 0.025, zoom: [0.7, 1.8], validation_images: 0}
    patterns: {weight: 0.02, zoom: [0.7, 2.0], validation_images: 0}
    brt: {weight: 0, images: 1, validation_images: 72}
camera: {backlight: 0.02, shade: 0.02, motion_blur: 0.04, blur: 0.04, dim: 0.04, noise: 0.05, blocks: 0.12}
optimiser: {rate: 1.5e-3, encoder_rate_share: 0.25, warm_up: 0.04, average: 0.995}
run: {validations: 2}
