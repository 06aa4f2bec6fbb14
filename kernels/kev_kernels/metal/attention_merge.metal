// Joins the parts of an attention whose keys were split across threadgroups. One thread per output element.
//
//   pieces [Q * HQ, parts, D + 2]: weighted values, then the peak score and the sum of weights
//   out [Q * HQ, D]

const uint dimension = thread_position_in_grid.x;
const size_t head_row = thread_position_in_grid.y;
const device float* piece = pieces + head_row * parts * (D + 2);

float peak = piece[D];
for (int part = 1; part < parts; ++part) {
  peak = max(peak, piece[part * (D + 2) + D]);
}
float weighted = 0.0f;
float total = 0.0f;
for (int part = 0; part < parts; ++part, piece += D + 2) {
  const float fade = exp2(piece[D] - peak);
  weighted += fade * piece[dimension];
  total += fade * piece[D + 1];
}
out[head_row * D + dimension] = T(weighted / total);
