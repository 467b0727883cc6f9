title: The edge network, trained on ShanghaiTech B alone
recipe: edge_b
splits: {A: test, B: test}
resize: native
rows:
  Teacher: {recipe: teacher_b}
  Edge: {}
  Edge, distilled: {teacher: teacher_b}
