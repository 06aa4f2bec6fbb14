// The delta rule, a chunk at a time. A SIMD-group keeps eight rows of one head's matrix in registers and takes them
// through the segments of one job. No other thread touches those rows, so a segment can continue from any earlier
// segment of its job with no barrier.
//
//   features, value_scales, terms: this launch's chunks, from delta_prepare
//   jobs [jobs + 1]: where each job's segments begin
//   segments [segments, 5]: the first chunk; the chunk after the last; where the initial matrix is (0 nowhere,
//       1 in prefix_states, 2 in trunk_states, 3 in final_states); its index there; the index to save at, or -1
//   prefix_states, trunk_states, final_states [any, HV, DV, DK]
//   mixed [chunks * CHUNK, HV * DV]: the rule's output

constexpr int C = 2 * HK * DK + HV * DV;
constexpr int TILES = DK / 8;

const uint lane = thread_index_in_simdgroup;
const int row = tile_row(lane);
const int column = tile_column(lane);
const int first_value = int(thread_position_in_grid.y) * 8;  // of the HV * DV
const int head = first_value / DV;
const int key_head = head / (HV / HK);
const int state_offset = (first_value + row) * DK + column;
const int plain = row * CHUNK + column;
const int transposed = column * CHUNK + row;
const float query_scale = rsqrt(float(DK));

const uint job = thread_position_in_grid.z;
for (int index = jobs[job]; index < jobs[job + 1]; ++index) {
  const device int* segment = segments + index * 5;
  const int origin = segment[2];

  float2 state[TILES];
  UNROLL for (int d = 0; d < TILES; ++d) {
    state[d] = float2(0.0f);
  }
  if (origin != 0) {
    const device float* initial = origin == 1 ? prefix_states : trunk_states;
    if (origin == 3) {
      initial = final_states;
    }
    initial += size_t(segment[3]) * (HV * DV * DK) + state_offset;
    UNROLL for (int d = 0; d < TILES; ++d) {
      state[d] = float2{initial[d * 8], initial[d * 8 + 1]};
    }
  }

  const int stop = segment[1];
  for (int chunk = segment[0]; chunk < stop; ++chunk) {
    const device Feature* channels = features + size_t(chunk) * (C * CHUNK);
    const device Feature* q = channels + key_head * DK * CHUNK;
    const device Feature* k = q + HK * DK * CHUNK;
    const device Feature* v = channels + (2 * HK * DK + first_value) * CHUNK;
    const float value_scale = value_scales[size_t(chunk) * (HV * DV) + first_value + row];
    const device float2* term = reinterpret_cast<const device float2*>(terms) + (size_t(chunk) * HV + head) * TERMS;
    const float2 since_start = term[TERM_SINCE_START + column / 2];

    // In these tiles a row is a value channel and a column a token.
    float2 predicted = float2(0.0f);
    float2 output = float2(0.0f);
    UNROLL for (int d = 0; d < TILES; ++d) {
      predicted = tile_multiply_add<float, float>(state[d], load_pair(k + d * 64 + plain), predicted);
      output = tile_multiply_add<float, float>(state[d], load_pair(q + d * 64 + plain), output);
    }
    const float2 error = load_pair(v + plain) * value_scale - predicted * since_start;
    const float2 correction = tile_multiply(error, term[TERM_SOLVE + lane]);
    output = tile_multiply_add<float, float>(correction, term[TERM_READ + lane], output * since_start);

    const float2 decayed_correction = correction * term[TERM_UNTIL_END + column / 2];
    const float2 decay = term[TERM_DECAY + column / 2];
    UNROLL for (int d = 0; d < TILES; ++d) {
      const float2 key_rows = float2{float(k[d * 64 + transposed]), float(k[d * 64 + transposed + CHUNK])};
      state[d] = tile_multiply_add<float, float>(decayed_correction, key_rows, state[d] * decay);
    }

    device float* result = mixed + (size_t(chunk) * CHUNK + column) * (HV * DV) + first_value + row;
    result[0] = output.x * query_scale;
    result[HV * DV] = output.y * query_scale;
  }

  if (segment[4] >= 0) {
    device float* saved = final_states + size_t(segment[4]) * (HV * DV * DK) + state_offset;
    UNROLL for (int d = 0; d < TILES; ++d) {
      saved[d * 8] = state[d].x;
      saved[d * 8 + 1] = state[d].y;
    }
  }
}
