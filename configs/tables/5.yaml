title: "Table V: HFEM's pooling"
recipe: paper
splits: {A: test, QNRF: test}
rows:
  No pooling:
    overrides: ["hfem.pooling=[]"]
    published: {A: [112.8, 184.4], QNRF: [169.4, 287.9]}
  Average:
    overrides: ["hfem.pooling=[mean]"]
    published: {A: [126.2, 208.1], QNRF: [214.0, 351.4]}
  Max:
    overrides: ["hfem.pooling=[max]"]
    published: {A: [97.6, 166.9], QNRF: [159.4, 267.7]}
  Average and max:
    overrides: ["hfem.pooling=[mean, max]"]
    published: {A: [103.6, 172.3], QNRF: [199.4, 355.2]}
