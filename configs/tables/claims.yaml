title: The paper's three large claims, from Tables III, IV and VII
recipe: paper
splits: {A: test, B: test}
images: 182
rows:
  MPCount, the first stage:
    overrides: [method=mpcount, hdsm.share=0]
    published: {A: [99.6, 182.9]}
  L2HCount:
    published: {A: [97.6, 166.9]}
  MPCount on real and simulated crops:
    overrides: [method=mpcount]
    published: {A: [121.8, 194.6]}
  No HFEM:
    overrides: ["hfem.scales=[]"]
    published: {A: [123.3, 215.6]}
  Addition:
    overrides: [network.fusion=add]
    published: {A: [121.1, 214.9]}
