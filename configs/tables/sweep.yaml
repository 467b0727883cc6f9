# Settings are compared on A's training split, which these runs do not train on, so that A's test split stays held out.
title: What the paper leaves open
recipe: paper
splits: {A: train, B: val}
images: 100
rows:
  First stage alone: {overrides: [method=mpcount, hdsm.share=0]}
  The recipe: {}
  Every crop simulated, GT x 1000: {overrides: [hdsm.share=1, hfem.truth=scaled]}
  Half simulated, GT x 1000: {overrides: [hdsm.share=0.5, hfem.truth=scaled]}
  Half simulated: {overrides: [hdsm.share=0.5]}
  At the first stage's rate: {overrides: [high_density.rate=null]}
  GT x 1: {overrides: [hfem.truth=density]}
  Shift 8: {overrides: [hdsm.shift_px=8]}
  Shift 32: {overrides: [hdsm.shift_px=32]}
  Shift 64: {overrides: [hdsm.shift_px=64]}
  Fresh high-density branch: {overrides: [high_density.start=fresh]}
  LDCM trained: {overrides: [high_density.ldcm=trained]}
