// The delta rule, a chunk at a time. A SIMD-group keeps eight rows of one head's matrix in registers and takes them
// through the segments of one job. No other thread touches those rows, so a segment can continue from any earlier
// segment of its job with no barrier.
//
//   features, terms: from delta_prepare
//   jobs [jobs + 1]: where each job's segments begin
//   segments [segments, 5]: the first chunk, the chunk after the last, where the entering matrix is (0 nowhere,
//       1 in prefix_states, 2 in trunk_states, 3 in final_states), its index there, and the index to save at or -1
//   prefix_states, trunk_states, final_states [any, HV, DV, DK]
//   mixed [this launch's chunks * CHUNK, HV * DV]

constexpr int C = 2 * HK * DK + HV * DV;
constexpr int TILES = DK / 8;

const uint lane = thread_index_in_simdgroup;
const int row = tile_row(lane);
const int column = tile_column(lane);
const int first_value = int(thread_position_in_grid.y) * 8;  // of the HV * DV
const int head = first_value / DV;
const int key_head = head / (HV / HK);
const int held = (first_value + row) * DK + column;
const int straight = row * CHUNK + column;
const int turned = column * CHUNK + row;
const int first_chunk = segments[0];

const uint job = thread_position_in_grid.z;
for (int index = jobs[job]; index < jobs[job + 1]; ++index) {
  const device int* segment = segments + index * 5;
  const int origin = segment[2];

  float2 state[TILES];
  UNROLL for (int d = 0; d < TILES; ++d) {
    state[d] = float2(0.0f);
  }
  if (origin != 0) {
    const device float* entering = origin == 1 ? prefix_states : trunk_states;
    if (origin == 3) {
      entering = final_states;
    }
    entering += size_t(segment[3]) * (HV * DV * DK) + held;
    UNROLL for (int d = 0; d < TILES; ++d) {
      state[d] = float2{entering[d * 8], entering[d * 8 + 1]};
    }
  }

  const int stop = segment[1];
  for (int chunk = segment[0]; chunk < stop; ++chunk) {
    const device float* channels = features + size_t(chunk) * (C * CHUNK);
    const device float* q = channels + key_head * DK * CHUNK;
    const device float* k = q + HK * DK * CHUNK;
    const device float* v = channels + (2 * HK * DK + first_value) * CHUNK;
    const device float2* term =
        reinterpret_cast<const device float2*>(terms) + (size_t(chunk) * HV + head) * TERM_COUNT * 32 + lane;

    // In these tiles a row is a value channel and a column a token.
    float2 recalled = float2(0.0f);
    float2 answered = float2(0.0f);
    UNROLL for (int d = 0; d < TILES; ++d) {
      const float2 keys = *reinterpret_cast<const device float2*>(k + d * 64 + straight);
      const float2 queries = *reinterpret_cast<const device float2*>(q + d * 64 + straight);
      recalled = tile_multiply_add<float, float>(state[d], keys, recalled);
      answered = tile_multiply_add<float, float>(state[d], queries, answered);
    }
    const float2 missed = *reinterpret_cast<const device float2*>(v + straight) - recalled * term[TERM_KEY_IN * 32];
    const float2 correction = tile_multiply(missed, term[TERM_SOLVE * 32]);
    answered = tile_multiply_add<float, float>(correction, term[TERM_READ * 32], answered * term[TERM_QUERY_IN * 32]);

    const float2 lasting = correction * term[TERM_KEY_OUT * 32];
    const float2 decay = term[TERM_DECAY * 32];
    UNROLL for (int d = 0; d < TILES; ++d) {
      const float2 key_rows = float2{k[d * 64 + turned], k[d * 64 + turned + CHUNK]};
      state[d] = tile_multiply_add<float, float>(lasting, key_rows, state[d] * decay);
    }

    device float* result = mixed + (size_t(chunk - first_chunk) * CHUNK + column) * (HV * DV) + first_value + row;
    result[0] = answered.x;
    result[HV * DV] = answered.y;
  }

  if (segment[4] >= 0) {
    device float* leaving = final_states + size_t(segment[4]) * (HV * DV * DK) + held;
    UNROLL for (int d = 0; d < TILES; ++d) {
      leaving[d * 8] = state[d].x;
      leaving[d * 8 + 1] = state[d].y;
    }
  }
}
