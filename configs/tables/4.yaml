title: "Table IV: HFEM's scale"
recipe: paper
splits: {A: test, QNRF: test}
rows:
  No HFEM:
    overrides: ["hfem.scales=[]"]
    published: {A: [123.3, 215.6], QNRF: [213.0, 374.7]}
  S1:
    overrides: ["hfem.scales=[1]"]
    published: {A: [116.9, 201.1], QNRF: [191.9, 335.2]}
  S2:
    overrides: ["hfem.scales=[2]"]
    published: {A: [113.9, 194.9], QNRF: [182.7, 326.8]}
  S3:
    overrides: ["hfem.scales=[3]"]
    published: {A: [97.6, 166.9], QNRF: [159.4, 267.7]}
  S2 and S3:
    overrides: ["hfem.scales=[2, 3]"]
    published: {A: [101.0, 178.3], QNRF: [180.4, 316.7]}
  S1 and S3:
    overrides: ["hfem.scales=[1, 3]"]
    published: {A: [123.2, 197.2], QNRF: [212.6, 382.5]}
