title: "Table II: from RGBT-CC to ShanghaiTech A and UCF-QNRF"
recipe: paper_rgbt
splits: {A: test, QNRF: test}
rows:
  MPCount:
    overrides: [method=mpcount, hdsm.share=0]
    published: {A: [178.0, 265.7], QNRF: [337.1, 522.9]}
  L2HCount:
    published: {A: [136.9, 235.8], QNRF: [272.3, 450.3]}
