title: "Table III: training data"
recipe: paper
splits: {A: test, QNRF: test}
rows:
  MPCount on real and simulated crops:
    overrides: [method=mpcount]
    published: {A: [121.8, 194.6], QNRF: [169.8, 295.0]}
  L2HCount:
    published: {A: [97.6, 166.9], QNRF: [159.4, 267.7]}
