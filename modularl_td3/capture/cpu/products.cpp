// Float32 matrix multiplication in any strides. At the sizes of RL networks, MKL spends much of its
// time copying and leaves AVX-512 unused on AMD's processors, and oneDNN is slow to start.
// Each element is summed in one fixed order, so the result does not depend on the thread count.
typedef long long Index;
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
constexpr Index LANES = 16, VECTORS = 4;
#define LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif defined(__AVX2__)
constexpr Index LANES = 8, VECTORS = 2;
#define LOW 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH 4, 12, 5, 13, 6, 14, 7, 15
#else
constexpr Index LANES = 4, VECTORS = 2;
#define LOW 0, 4, 1, 5
#define HIGH 2, 6, 3, 7
#endif
#ifdef __clang__
#define INTERLEAVE(a, b, half) __builtin_shufflevector(a, b, half)
#else
#define INTERLEAVE(a, b, half) __builtin_shuffle(a, b, Lanes{half})
#endif

// A tile of ROWS × WIDTH sums fills the registers, and a panel of DEPTH × WIDTH the first cache.
constexpr Index ROWS = 6, WIDTH = LANES * VECTORS, DEPTH = 8192 / WIDTH / (LANES == 16 ? 1 : 2);
constexpr Index TASK_ROWS = 384, TASK_COLUMNS = 64;  // as in `replay.py`

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int Lanes __attribute__((vector_size(4 * LANES)));
typedef float Panel[DEPTH][WIDTH];

INLINE Index least(Index a, Index b) { return a < b ? a : b; }
// No function: Clang takes a reference to a vector for aligned, whatever its type says.
#define vector_at(address) (*(Vector*)(address))

struct Matrix {
  float* data;
  Index stack_stride, row_stride, column_stride;

  float* at(Index i, Index j) const { return data + i * row_stride + j * column_stride; }
  Matrix from(Index n, Index i, Index j) const {
    return {data ? at(i, j) + n * stack_stride : data, 0, row_stride, column_stride};
  }
};

// `bias` and `gate` may have no data. Their rows are contiguous if those of `out` are.
struct Product {
  Matrix out, left, right, bias, gate;
  Index rows, columns, inner, relu;
};

INLINE void transpose(Vector (&square)[LANES]) {
  UNROLLED for (int round = 1; round < LANES; round *= 2) {
    Vector mixed[LANES];
    UNROLLED for (int n = 0; n < LANES / 2; n++) {
      mixed[2 * n] = INTERLEAVE(square[n], square[n + LANES / 2], LOW);
      mixed[2 * n + 1] = INTERLEAVE(square[n], square[n + LANES / 2], HIGH);
    }
    UNROLLED for (int n = 0; n < LANES; n++) square[n] = mixed[n];
  }
}

// Columns beyond the last are filled up to a whole vector, with values that nobody uses.
static void pack(Matrix right, Index depth, Index columns, Panel& panel) {
  for (Index j = 0; j < columns; j += LANES) {
    Index k = 0, count = least(LANES, columns - j);
    if (right.column_stride == 1 && count == LANES) {
      for (; k < depth; k++) vector_at(&panel[k][j]) = vector_at(right.at(k, j));
    } else if (right.row_stride == 1) {
      for (; k + LANES <= depth; k += LANES) {
        Vector square[LANES];
        UNROLLED for (int n = 0; n < LANES; n++)
          square[n] = vector_at(right.at(k, j + least(n, count - 1)));
        transpose(square);
        UNROLLED for (int n = 0; n < LANES; n++) vector_at(&panel[k + n][j]) = square[n];
      }
    }
    for (; k < depth; k++) {
      vector_at(&panel[k][j]) = Vector{};
      for (Index n = 0; n < count; n++) panel[k][j + n] = *right.at(k, j + n);
    }
  }
}

// Multiplies all rows by one panel of USED whole vectors. `first` and `last` are among the panels
// that add up to these columns.
template <int USED>
static void multiply_panel(const Product& p, const Panel& panel, bool first, bool last) {
  if constexpr (USED > 1)
    if (p.columns <= LANES * (USED - 1)) return multiply_panel<USED - 1>(p, panel, first, last);
  const Index step = p.left.column_stride, depth = p.inner;
  for (Index top = 0; top < p.rows; top += ROWS) {
    Index row[ROWS];  // a short tile repeats its last row
    UNROLLED for (int i = 0; i < ROWS; i++) row[i] = least(top + i, p.rows - 1);
#define EACH_SUM UNROLLED for (int i = 0; i < ROWS; i++) UNROLLED for (int v = 0; v < USED; v++)
#define OF(matrix) vector_at(p.matrix.data + row[i] * p.matrix.row_stride + v * LANES)
    Vector sums[ROWS][USED];
    EACH_SUM sums[i][v] = Vector{};
    const float* left[ROWS];
    UNROLLED for (int i = 0; i < ROWS; i++) left[i] = p.left.at(row[i], 0);
    for (Index k = 0; k < depth; k++)
      EACH_SUM sums[i][v] += left[i][k * step] * vector_at(&panel[k][v * LANES]);
    if (!first) EACH_SUM sums[i][v] += OF(out);
    if (last && p.bias.data) EACH_SUM sums[i][v] += OF(bias);
    if (last && p.relu) EACH_SUM sums[i][v] = sums[i][v] < 0 ? Vector{} : sums[i][v];
    if (last && p.gate.data) EACH_SUM sums[i][v] = OF(gate) <= 0 ? Vector{} : sums[i][v];
    float* const out = p.out.data;
    const Index stride = p.out.row_stride;
    EACH_SUM vector_at(out + row[i] * stride + v * LANES) = sums[i][v];
  }
}

static void multiply_block(const Product& p) {
  alignas(64) Panel panel;
  Product part = p;
  for (Index k = 0; k < p.inner; k += DEPTH) {
    part.left = p.left.from(0, 0, k), part.inner = least(DEPTH, p.inner - k);
    pack(p.right.from(0, k, 0), part.inner, p.columns, panel);
    multiply_panel<VECTORS>(part, panel, k == 0, k + DEPTH >= p.inner);
  }
}

// For rows that are not whole vectors: the sums go to a buffer, and are finished one by one.
static void multiply_through_buffer(const Product& p) {
  alignas(64) float sums[TASK_ROWS][WIDTH];
  multiply_block({{sums[0], 0, WIDTH, 1}, p.left, p.right, {}, {}, p.rows, p.columns, p.inner, 0});
  const Product q = p;  // which the stores below cannot change
  const bool plain = !q.bias.data && !q.relu && !q.gate.data;
  for (Index i = 0; i < q.rows; i++) {
    for (Index j = 0; plain && j < q.columns; j++) *q.out.at(i, j) = sums[i][j];
    for (Index j = 0; !plain && j < q.columns; j++) {
      float sum = q.bias.data ? sums[i][j] + *q.bias.at(i, j) : sums[i][j];
      bool closed = (q.relu && sum < 0) || (q.gate.data && *q.gate.at(i, j) <= 0);
      *q.out.at(i, j) = closed ? 0 : sum;
    }
  }
}

// A task is a block of TASK_ROWS × TASK_COLUMNS of one matrix of the stack.
extern "C" void multiply(const Product& p, Index begin, Index end) {
  Index across = (p.columns + TASK_COLUMNS - 1) / TASK_COLUMNS;
  Index down = (p.rows + TASK_ROWS - 1) / TASK_ROWS;
  for (Index task = begin; task < end; task++) {
    Index n = task / (down * across), i = task / across % down * TASK_ROWS;
    Index j = task % across * TASK_COLUMNS, stop = least(j + TASK_COLUMNS, p.columns);
    for (Index columns; j < stop; j += columns) {
      columns = stop - j < LANES ? stop - j : least(WIDTH, (stop - j) / LANES * LANES);
      Product block = {p.out.from(n, i, j),  p.left.from(n, i, 0), p.right.from(n, 0, j),
                       p.bias.from(n, i, j), p.gate.from(n, i, j), least(TASK_ROWS, p.rows - i),
                       columns,              p.inner,              p.relu};
      bool whole = columns >= LANES && p.out.column_stride == 1;
      whole ? multiply_block(block) : multiply_through_buffer(block);
    }
  }
}
