// Attention over a token tree with an online softmax. One threadgroup per block of rows, key head and part.
//
// A row is a (query, query head) pair of one key head, numbered query * GROUP + member, so the heads of a group share
// every key that is read. Each SIMD-group takes SLICE of the D dimensions for all of the block's rows: registers do not
// grow with D, and only partial scores pass through threadgroup memory.
//
//   queries [Q, HQ, D], keys, values [N, HKV, D]
//   blocks [blocks, 4]: the first row, the row after the last, and the same for the spans that all of them see
//   spans [spans, 2]: the first key and the key after the last
//   first, last [Q]: each query's keys in its own segment
//   out [Q, HQ, D]; if SPLIT, [Q, HQ, parts, D + 2] for attention_merge

constexpr int GROUP = HQ / HKV;
constexpr int SLICES = D / SLICE;
constexpr int ROW_TILES = ROWS / 8;
constexpr int KEY_TILES = 4;
constexpr int KEYS = KEY_TILES * 8;
constexpr int STRIDE = HKV * D;

const uint lane = thread_index_in_simdgroup;
const int row = tile_row(lane);
const int column = tile_column(lane);
const int slice = int(simdgroup_index_in_threadgroup);
const int key_head = int(threadgroup_position_in_grid.y);
const int part = int(threadgroup_position_in_grid.z);
const int parts = int(threadgroups_per_grid.z);
const device int* block = blocks + threadgroup_position_in_grid.x * 4;
const int first_row = block[0];
const int last_row = block[1] - 1;
const float scale = M_LOG2E_F * rsqrt(float(D));

threadgroup float2 partial[SLICES * ROW_TILES * KEY_TILES * 32];

// Each run of 32 dimensions fills four tiles, in an order that lets a lane read neighbouring elements. The order does
// not change a dot product, and the output is written back in the same order.
vec<Operand, 2> q[ROW_TILES][SLICE / 8];
float2 output[ROW_TILES][SLICE / 8];
float2 weight_sum[ROW_TILES];
float max_score[ROW_TILES];
int own_first[ROW_TILES];
int own_last[ROW_TILES];
size_t head_row[ROW_TILES];
UNROLL for (int r = 0; r < ROW_TILES; ++r) {
  const int pair = min(first_row + r * 8 + row, last_row);  // spare rows repeat the last one
  head_row[r] = size_t(pair / GROUP) * HQ + key_head * GROUP + pair % GROUP;
  own_first[r] = first[pair / GROUP];
  own_last[r] = last[pair / GROUP];
  weight_sum[r] = float2(0.0f);
  max_score[r] = -1e38f;  // finite, so that a row that has seen no key yet subtracts no infinities
  const device T* query_row = queries + head_row[r] * D + slice * SLICE + column * 4;
  UNROLL for (int d = 0; d < SLICE / 8; ++d) {
    const int at = d / 4 * 32 + d % 4;
    q[r][d] = vec<Operand, 2>{Operand(query_row[at]), Operand(query_row[at + 4])};
    output[r][d] = float2(0.0f);
  }
}

// The shared spans, then one more that covers the rows' own segments.
int query = first_row / GROUP;
for (int span = block[2]; span <= block[3]; ++span) {
  const bool own = span == block[3];
  const int start = own ? first[first_row / GROUP] : spans[2 * span];
  const int stop = own ? last[last_row / GROUP] + 1 : spans[2 * span + 1];
  for (int key = start + part * KEYS; key < stop; key += parts * KEYS) {
    if (own) {
      while (last[query] < key) {
        ++query;
      }
      if (first[query] >= key + KEYS) {
        continue;  // these keys lie between the rows' segments
      }
    }
    const int limit = stop - 1 - key;  // spare keys repeat the last one, and get no weight
    const size_t offset = size_t(key) * STRIDE + key_head * D + slice * SLICE;

    float2 scores[ROW_TILES][KEY_TILES];
    UNROLL for (int j = 0; j < KEY_TILES; ++j) {
      const device T* even = keys + offset + (min(j * 8 + column, limit) * STRIDE + row * 4);
      const device T* odd = keys + offset + (min(j * 8 + column + 1, limit) * STRIDE + row * 4);
      UNROLL for (int r = 0; r < ROW_TILES; ++r) {
        scores[r][j] = float2(0.0f);
      }
      UNROLL for (int d = 0; d < SLICE / 8; ++d) {
        const int at = d / 4 * 32 + d % 4;
        const vec<Operand, 2> k = vec<Operand, 2>{Operand(even[at]), Operand(odd[at])};
        UNROLL for (int r = 0; r < ROW_TILES; ++r) {
          scores[r][j] = tile_multiply_add<Operand, Operand>(q[r][d], k, scores[r][j]);
        }
      }
    }

    if (SLICES > 1) {
      constexpr int COUNT = ROW_TILES * KEY_TILES;
      threadgroup_barrier(mem_flags::mem_threadgroup);  // the previous scores have been read
      UNROLL for (int i = 0; i < COUNT; ++i) {
        partial[(slice * COUNT + i) * 32 + lane] = scores[i / KEY_TILES][i % KEY_TILES];
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);  // these scores have been written
      UNROLL for (int i = 0; i < COUNT; ++i) {
        float2 sum = partial[i * 32 + lane];
        UNROLL for (int other = 1; other < SLICES; ++other) {
          sum += partial[(other * COUNT + i) * 32 + lane];
        }
        scores[i / KEY_TILES][i % KEY_TILES] = sum;
      }
    }

    UNROLL for (int r = 0; r < ROW_TILES; ++r) {
      const int lowest = own ? own_first[r] - key : 0;
      const int highest = own ? own_last[r] - key : limit;
      float2 pair_max = float2(max_score[r]);
      UNROLL for (int j = 0; j < KEY_TILES; ++j) {
        const int at = j * 8 + column;
        scores[r][j] = float2{at >= lowest && at <= highest ? scores[r][j].x * scale : -INFINITY,
                              at + 1 >= lowest && at + 1 <= highest ? scores[r][j].y * scale : -INFINITY};
        pair_max = max(pair_max, scores[r][j]);
      }
      const float new_max = tile_row_max(pair_max);
      const float rescale = exp2(max_score[r] - new_max);
      max_score[r] = new_max;
      weight_sum[r] *= rescale;
      UNROLL for (int j = 0; j < KEY_TILES; ++j) {
        scores[r][j] = exp2(scores[r][j] - new_max);
        weight_sum[r] += scores[r][j];
      }
      UNROLL for (int d = 0; d < SLICE / 8; ++d) {
        output[r][d] *= rescale;
      }
    }

    // The weights stay in fp32: over a long state, many that fp16 would lose add up.
    UNROLL for (int j = 0; j < KEY_TILES; ++j) {
      const device T* value_row = values + offset + (min(j * 8 + row, limit) * STRIDE + column * 4);
      UNROLL for (int d = 0; d < SLICE / 8; ++d) {
        const int at = d / 4 * 32 + d % 4 * 2;
        const vec<Operand, 2> v = vec<Operand, 2>{Operand(value_row[at]), Operand(value_row[at + 1])};
        UNROLL for (int r = 0; r < ROW_TILES; ++r) {
          output[r][d] = tile_multiply_add<float, Operand>(scores[r][j], v, output[r][d]);
        }
      }
    }
  }
}

UNROLL for (int r = 0; r < ROW_TILES; ++r) {
  const float total = tile_row_sum(weight_sum[r]);
  const float normaliser = SPLIT ? 1.0f : 1.0f / total;
  if (first_row + r * 8 + row <= last_row) {
    device Out* result = out + (SPLIT ? (head_row[r] * parts + part) * (D + 2) : head_row[r] * D);
    UNROLL for (int d = 0; d < SLICE / 8; ++d) {
      const int at = slice * SLICE + column * 4 + d / 4 * 32 + d % 4 * 2;
      result[at] = Out(output[r][d].x * normaliser);
      result[at + 1] = Out(output[r][d].y * normaliser);
    }
    if (SPLIT && slice == 0 && column == 0) {
      result[D] = Out(max_score[r]);
      result[D + 1] = Out(total);
    }
  }
}
