title: "Table VI: DDMEM's memories"
recipe: paper
splits: {A: test, QNRF: test}
rows:
  LDCM:
    overrides: ["network.memories=[ldcm]"]
    published: {A: [98.6, 174.3], QNRF: [178.0, 313.0]}
  HDCM:
    overrides: ["network.memories=[hdcm]"]
    published: {A: [101.4, 174.5], QNRF: [179.4, 315.6]}
  Both:
    published: {A: [97.6, 166.9], QNRF: [159.4, 267.7]}
