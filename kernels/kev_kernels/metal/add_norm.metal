// Adds a layer's update to the residual stream and takes the RMS norm of the sum. One threadgroup per row.
//
//   residual, summed [T, H] in fp32; update, normed [T, H]; gain [H]

constexpr int PER_THREAD = (H + THREADS - 1) / THREADS;

const int first = int(thread_index_in_threadgroup);
const size_t start = size_t(threadgroup_position_in_grid.y) * H;

threadgroup float partial[THREADS / 32];

float sums[PER_THREAD];
float squares = 0.0f;
UNROLL for (int i = 0; i < PER_THREAD; ++i) {
  const int channel = i * THREADS + first;
  sums[i] = channel < H ? residual[start + channel] + float(update[start + channel]) : 0.0f;
  squares += sums[i] * sums[i];
}
squares = simd_sum(squares);
if (thread_index_in_simdgroup == 0) {
  partial[simdgroup_index_in_threadgroup] = squares;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

float total = 0.0f;
UNROLL for (int i = 0; i < THREADS / 32; ++i) {
  total += partial[i];
}
const float scale = rsqrt(total / float(H) + eps);
UNROLL for (int i = 0; i < PER_THREAD; ++i) {
  const int channel = i * THREADS + first;
  if (channel < H) {
    summed[start + channel] = sums[i];
    normed[start + channel] = T(sums[i] * scale * gain[channel]);
  }
}
