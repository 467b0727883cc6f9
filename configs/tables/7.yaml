title: "Table VII: DDMEM's fusion"
recipe: paper
splits: {A: test, QNRF: test}
rows:
  Addition:
    overrides: [network.fusion=add]
    published: {A: [121.1, 214.9], QNRF: [192.5, 337.7]}
  Adaptive selection:
    overrides: [network.fusion=adaptive]
    published: {A: [100.7, 177.2], QNRF: [181.3, 321.6]}
  Concatenation:
    overrides: [network.fusion=concat]
    published: {A: [97.6, 166.9], QNRF: [159.4, 267.7]}
