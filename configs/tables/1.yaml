title: "Table I: from ShanghaiTech B to A and UCF-QNRF"
recipe: paper
splits: {A: test, QNRF: test, B: test}
rows:
  MPCount:
    overrides: [method=mpcount, hdsm.share=0]
    published: {A: [99.6, 182.9], QNRF: [165.6, 290.4]}
  L2HCount:
    published: {A: [97.6, 166.9], QNRF: [159.4, 267.7]}
  L2HCount, literal:
    overrides:
      - hdsm.share=1  # only simulated crops
      - hfem.truth=scaled  # Eq. 2 multiplies by the ground truth of L_den
      - high_density.rate=null  # optimiser.rate, which is the paper's 1e-4
      - loss.enh=0.5  # the mean of the two views: one MSE with a weight of 1
      - high_density.validate_start=false  # otherwise this row could report the first stage's weights
