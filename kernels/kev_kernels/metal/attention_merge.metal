// Joins the parts of an attention whose keys were split across threadgroups. One thread per output element.
//
//   pieces [Q * HQ, parts, D + 2]: the weighted sum of values, then the largest score and the sum of weights
//   out [Q * HQ, D]

const uint dimension = thread_position_in_grid.x;
const size_t head_row = thread_position_in_grid.y;
const device float* piece = pieces + head_row * parts * (D + 2);

float max_score = piece[D];
for (int part = 1; part < parts; ++part) {
  max_score = max(max_score, piece[part * (D + 2) + D]);
}
float output = 0.0f;
float total = 0.0f;
for (int part = 0; part < parts; ++part, piece += D + 2) {
  const float rescale = exp2(piece[D] - max_score);
  output += rescale * piece[dimension];
  total += rescale * piece[D + 1];
}
out[head_row * D + dimension] = T(output / total);
