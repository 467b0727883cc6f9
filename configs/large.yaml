# The shipped `large` model: the data of `edge`, with LoRA adapters in every block of DINOv2-S.
base: edge
steps: 20000
network: {preset: large, tuned_blocks: 12, adapter_rank: 32}
data: {batch: 64, crop_px: 288, paste: 0.03}
optimiser: {rate: 1.5e-3, encoder_rate_share: 0.35, weight_decay: 0.03}
