// The RMS norm of query or key heads, then their rotary embedding. One SIMD-group per row and head.
//
//   heads [T * head_count, head_width]: only the first D values of each are read
//   gain [D], unused unless NORMED; positions [T]; out [T * head_count, D]

constexpr int PAIRS = ROTARY / 2;

const int lane = int(thread_index_in_simdgroup);
const int head_row = int(thread_position_in_grid.y);
const device T* x = heads + size_t(head_row) * size_t(head_width);
device T* y = out + size_t(head_row) * D;

float scale = 1.0f;
if (NORMED) {
  float squares = 0.0f;
  for (int i = lane; i < D; i += 32) {
    squares += float(x[i]) * float(x[i]);
  }
  scale = rsqrt(simd_sum(squares) / float(D) + eps);
}

// The angles are computed as MLX's own RoPE kernel computes them, so that keys from either route go together.
const float token = float(positions[head_row / head_count]);
for (int i = lane; i < PAIRS; i += 32) {
  const float angle = token * exp2(-(float(i) / float(PAIRS)) * log2_base);
  const float cosine = metal::fast::cos(angle);
  const float sine = metal::fast::sin(angle);
  const float low = float(x[i]) * (NORMED ? scale * float(gain[i]) : 1.0f);
  const float high = float(x[i + PAIRS]) * (NORMED ? scale * float(gain[i + PAIRS]) : 1.0f);
  y[i] = T(low * cosine - high * sine);
  y[i + PAIRS] = T(low * sine + high * cosine);
}
for (int i = ROTARY + lane; i < D; i += 32) {
  y[i] = T(float(x[i]) * (NORMED ? scale * float(gain[i]) : 1.0f));
}
