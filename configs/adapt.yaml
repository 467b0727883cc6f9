# The recipe of train.adapt; train.fit cannot use it. `site` is the user's labelled frames. `crowds` is synthetic dense
# crowds, whose target is the original model's prediction.
teacher: edge  # replaced by --model
steps: 300
freeze: [encoder.conv1, encoder.bn1, encoder.layer1]  # training these fits a site better, but degrades dense counts
fixed_batch_norm: true
data:
  batch: 8
  crop_px: 224
  aspect: 1.1
  sets:
    site: {weight: 3, zoom: [0.8, 1.25], on_heads: 0.5, distil: 0}
    crowds: {weight: 3, distil: 1}
camera: {colour: 0.3}
optimiser: {rate: 2.5e-4, warm_up: 0.1, weight_decay: 0, clip_norm: 10, average: 0.95}
