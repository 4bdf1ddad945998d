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
#ifdef __aarch64__
constexpr Index LANES = 4, VECTORS = 4;  // NEON has 32 registers
#else
constexpr Index LANES = 4, VECTORS = 2;
#endif
#define LOW 0, 4, 1, 5
#define HIGH 2, 6, 3, 7
#endif
#ifdef __clang__
#define INTERLEAVE(a, b, half) __builtin_shufflevector(a, b, half)
#else
#define INTERLEAVE(a, b, half) __builtin_shuffle(a, b, Lanes{half})
#endif

// A tile of sums fills the registers, and a panel of the right matrix half of the first cache.
constexpr Index WIDTH = LANES * VECTORS, PANEL = LANES == 16 ? 8192 : 4096;
constexpr Index TASK_ROWS = 384, TASK_COLUMNS = 64;  // as in `executor.py`

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int Lanes __attribute__((vector_size(4 * LANES)));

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
  // If given, the left matrix's element (i, k) is at row_places[i] + inner_places[k].
  const Index *row_places, *inner_places;
};

// Where a row's v-th vector starts. The last one overlaps the one before it.
INLINE Index start(Index v, Index columns) {
  return columns < LANES ? 0 : least(v * LANES, columns - LANES);
}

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

// Fewer columns than a vector are filled up with values that nobody uses.
static void pack(Matrix right, Index depth, Index columns, Index used, Vector* panel) {
  for (Index v = 0; v < used; v++) {
    Index k = 0, j = start(v, columns), count = least(LANES, columns);
    if (right.column_stride == 1 && count == LANES) {
      for (; k < depth; k++) panel[k * used + v] = vector_at(right.at(k, j));
    } else if (right.row_stride == 1 && depth >= LANES) {
      for (; k < depth; k += LANES) {
        Vector square[LANES];
        Index top = least(k, depth - LANES);
        UNROLLED for (int n = 0; n < LANES; n++)
          square[n] = vector_at(right.at(top, j + least(n, count - 1)));
        transpose(square);
        UNROLLED for (int n = 0; n < LANES; n++) panel[(top + n) * used + v] = square[n];
      }
    }
    for (; k < depth; k++) {
      panel[k * used + v] = Vector{};
      for (Index n = 0; n < count; n++) panel[k * used + v][n] = *right.at(k, j + n);
    }
  }
}

// Multiplies all rows by one panel that is USED vectors wide. `first` and `last` are among the
// panels that add up to these columns.
template <int USED>
static void multiply_panel(const Product& p, const Vector* panel, bool first, bool last) {
  if constexpr (USED > 1)
    if (p.columns <= LANES * (USED - 1)) return multiply_panel<USED - 1>(p, panel, first, last);
  constexpr int ROWS = 2 * USED <= VECTORS ? 8 : 6;
  const Index step = p.left.column_stride, depth = p.inner, *const places = p.inner_places;
  const Index end = start(USED - 1, p.columns);
  for (Index top = 0; top < p.rows; top += ROWS) {
    Index row[ROWS];  // a short tile repeats its last row
    UNROLLED for (int i = 0; i < ROWS; i++) row[i] = least(top + i, p.rows - 1);
#define EACH_SUM UNROLLED for (int i = 0; i < ROWS; i++) UNROLLED for (int v = 0; v < USED; v++)
#define AT(data, stride) vector_at(data + row[i] * stride + (v < USED - 1 ? v * LANES : end))
#define OF(matrix) AT(p.matrix.data, p.matrix.row_stride)
    Vector sums[ROWS][USED];
    EACH_SUM sums[i][v] = Vector{};
    const float* left[ROWS];
    UNROLLED for (int i = 0; i < ROWS; i++)
      left[i] = places ? p.left.data + p.row_places[row[i]] : p.left.at(row[i], 0);
    if (places) {
      for (Index k = 0; k < depth; k++) EACH_SUM sums[i][v] += left[i][places[k]] * panel[k * USED + v];
    } else {
      for (Index k = 0; k < depth; k++) EACH_SUM sums[i][v] += left[i][k * step] * panel[k * USED + v];
    }
    if (!first) EACH_SUM sums[i][v] += OF(out);
    if (last && p.bias.data) EACH_SUM sums[i][v] += OF(bias);
    if (last && p.relu) EACH_SUM sums[i][v] = sums[i][v] < 0 ? Vector{} : sums[i][v];
    if (last && p.gate.data) EACH_SUM sums[i][v] = OF(gate) <= 0 ? Vector{} : sums[i][v];
    float* const out = p.out.data;
    const Index stride = p.out.row_stride;
    EACH_SUM AT(out, stride) = sums[i][v];
  }
}

static void multiply_block(const Product& p) {
  alignas(64) Vector panel[PANEL / LANES];
  const Index used = (p.columns + LANES - 1) / LANES, depth = PANEL / LANES / used;
  Product part = p;
  for (Index k = 0; k < p.inner; k += depth) {
    part.left = p.left.from(0, 0, k), part.inner = least(depth, p.inner - k);
    if (p.inner_places) part.inner_places = p.inner_places + k;
    pack(p.right.from(0, k, 0), part.inner, p.columns, used, panel);
    multiply_panel<VECTORS>(part, panel, k == 0, k + depth >= p.inner);
  }
}

// For rows that are not whole vectors: the sums go to a buffer, and are finished one by one.
static void multiply_through_buffer(const Product& p) {
  alignas(64) float sums[TASK_ROWS][WIDTH];
  Product bare = p;
  bare.out = {sums[0], 0, WIDTH, 1}, bare.bias = bare.gate = {}, bare.relu = 0;
  multiply_block(bare);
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
      columns = least(WIDTH, stop - j);
      Product block = {p.out.from(n, i, j),  p.left.from(n, i, 0), p.right.from(n, 0, j),
                       p.bias.from(n, i, j), p.gate.from(n, i, j), least(TASK_ROWS, p.rows - i),
                       columns,              p.inner,              p.relu,
                       p.row_places ? p.row_places + i : nullptr,   p.inner_places};
      bool whole = columns >= LANES && p.out.column_stride == 1;
      whole ? multiply_block(block) : multiply_through_buffer(block);
    }
  }
}
