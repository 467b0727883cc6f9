# Table II: the paper's recipe on RGBT-CC's daylight RGB images.
base: paper
data:
  sets:
    RGBT-CC: {}
