// The gated RMS norm, which also puts trunks and branches back in row order. One SIMD-group per row and value head.
//
//   trunks, branches [any, HV * DV]: from delta_scan
//   places [T]: a row of trunks, or -1 - r for row r of branches
//   z, out [T, HV * DV], gain [DV]

constexpr int PER_LANE = (DV + 31) / 32;

const int lane = int(thread_index_in_simdgroup);
const size_t head = thread_position_in_grid.y;
const size_t token = thread_position_in_grid.z;
const int place = places[token];
const device float* mixed = place >= 0 ? trunks : branches;
mixed += (size_t(place >= 0 ? place : -1 - place) * HV + head) * DV;

float values[PER_LANE];
float squares = 0.0f;
UNROLL for (int i = 0; i < PER_LANE; ++i) {
  values[i] = i * 32 + lane < DV ? mixed[i * 32 + lane] : 0.0f;
  squares += values[i] * values[i];
}
const float scale = rsqrt(simd_sum(squares) / float(DV) + eps);

UNROLL for (int i = 0; i < PER_LANE; ++i) {
  const int channel = i * 32 + lane;
  if (channel < DV) {
    const size_t at = (token * HV + head) * DV + channel;
    const float gate = float(z[at]);
    out[at] = T(values[i] * scale * gain[channel] * gate * sigmoid_of(gate));
  }
}
