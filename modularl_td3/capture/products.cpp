// Float32 matrix products for compiled steps, in any strides. `products.py` says why they exist.
// Each element is summed in one fixed order, so the result does not depend on the thread count.
#include <omp.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <xmmintrin.h>

#include <algorithm>
#include <cstring>

namespace {

#ifdef __AVX512F__
constexpr int64_t LANES = 16, VECTORS = 4;
#else
constexpr int64_t LANES = 8, VECTORS = 2;
#endif
// A tile of ROWS × WIDTH sums fills the registers, and a panel of DEPTH × WIDTH the first cache.
constexpr int64_t ROWS = 6, WIDTH = LANES * VECTORS, DEPTH = 128, ROWS_PER_TASK = 64 * ROWS;
constexpr int64_t LEAST_FOR_THREADS = 1 << 19;  // multiply-adds

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Panel[DEPTH][WIDTH];

struct Matrix {
  float* data;
  int64_t rows, columns, row_stride, column_stride;

  float* at(int64_t i, int64_t j) const { return data + i * row_stride + j * column_stride; }
  Matrix block(int64_t i, int64_t j, int64_t height, int64_t width) const {
    height = std::min(height, rows - i), width = std::min(width, columns - j);
    return {at(i, j), height, width, row_stride, column_stride};
  }
};

struct Stack {
  int64_t dimensions, *sizes, *strides;
  void* data;

  explicit Stack(AtenTensorHandle tensor) {
    aoti_torch_get_dim(tensor, &dimensions);
    aoti_torch_get_sizes(tensor, &sizes);
    aoti_torch_get_strides(tensor, &strides);
    aoti_torch_get_data_ptr(tensor, &data);
  }
  Matrix operator[](int64_t index) const {
    int64_t last = dimensions - 1;
    float* start = static_cast<float*>(data) + index * strides[0];
    return {start, sizes[last - 1], sizes[last], strides[last - 1], strides[last]};
  }
};

void pack(Matrix right, Panel& panel) {
  if (right.columns < WIDTH) std::memset(panel, 0, right.rows * sizeof panel[0]);
  int64_t k = 0;
  if (right.column_stride == 1 && right.columns == WIDTH) {
    for (; k < right.rows; k++) std::memcpy(panel[k], right.at(k, 0), sizeof panel[k]);
  } else if (right.row_stride == 1 && right.columns % 4 == 0) {
    k = right.rows / 4 * 4;
    for (int64_t j = 0; j < right.columns; j += 4) {
      for (int64_t i = 0; i < k; i += 4) {
        __m128 square[4];
        for (int n = 0; n < 4; n++) square[n] = _mm_loadu_ps(right.at(0, j + n) + i);
        _MM_TRANSPOSE4_PS(square[0], square[1], square[2], square[3]);
        for (int n = 0; n < 4; n++) _mm_store_ps(&panel[i + n][j], square[n]);
      }
    }
  }
  for (; k < right.rows; k++)
    for (int64_t j = 0; j < right.columns; j++) panel[k][j] = *right.at(k, j);
}

// out = left × panel, or out += that, for at most ROWS rows and USED vectors of columns.
template <int USED>
void multiply_tile(Matrix left, const Panel& panel, Matrix out, bool add) {
  if constexpr (USED > 1)
    if (out.columns <= LANES * (USED - 1)) return multiply_tile<USED - 1>(left, panel, out, add);
  const float* rows[ROWS];  // a short tile repeats its last row
  for (int64_t i = 0; i < ROWS; i++) rows[i] = left.at(std::min(i, left.rows - 1), 0);
  Vector sums[ROWS][USED] = {};
  for (int64_t k = 0; k < left.columns; k++)
    for (int i = 0; i < ROWS; i++)
      for (int v = 0; v < USED; v++)
        sums[i][v] += rows[i][k * left.column_stride] * reinterpret_cast<const Vector*>(panel[k])[v];

#pragma GCC unroll 6
  for (int i = 0; i < ROWS; i++) {
    if (i == out.rows) break;
#pragma GCC unroll 4
    for (int v = 0; v < USED; v++) {
      float* target = out.at(i, 0) + v * LANES;
      int64_t count = out.columns - v * LANES;
      Vector sum = sums[i][v], &whole = *reinterpret_cast<Vector*>(target);
      if (count >= LANES)
        whole = add ? whole + sum : sum;
      else
        for (int64_t j = 0; j < count; j++) target[j] = add ? target[j] + sum[j] : sum[j];
    }
  }
}

void multiply_block(Matrix left, Matrix right, Matrix out) {
  alignas(64) Panel panel;
  for (int64_t k = 0; k < right.rows; k += DEPTH) {
    pack(right.block(k, 0, DEPTH, WIDTH), panel);
    for (int64_t i = 0; i < out.rows; i += ROWS)
      multiply_tile<VECTORS>(left.block(i, k, ROWS, DEPTH), panel, out.block(i, 0, ROWS, WIDTH), k);
  }
}

}  // namespace

// [rows, inner] by [inner, columns], or a stack of such. No size may be 0.
extern "C" AOTITorchError aoti_torch_cpu_product(
    AtenTensorHandle left_tensor, AtenTensorHandle right_tensor, AtenTensorHandle* result) {
  Stack left(left_tensor), right(right_tensor);
  int64_t count = left.dimensions == 3 ? left.sizes[0] : 1, skipped = 3 - left.dimensions;
  int64_t rows = left[0].rows, inner = left[0].columns, columns = right[0].columns;
  int64_t sizes[] = {count, rows, columns}, strides[] = {rows * columns, columns, 1};
  if (AOTITorchError error = aoti_torch_empty_strided(
          left.dimensions, sizes + skipped, strides + skipped, aoti_torch_dtype_float32(),
          aoti_torch_device_type_cpu(), 0, result))
    return error;
  Stack out(*result);

  int64_t across = (columns + WIDTH - 1) / WIDTH, down = (rows + ROWS_PER_TASK - 1) / ROWS_PER_TASK;
  auto run = [&](int64_t task) {
    int64_t n = task / (down * across);
    int64_t i = task / across % down * ROWS_PER_TASK, j = task % across * WIDTH;
    multiply_block(
        left[n].block(i, 0, ROWS_PER_TASK, inner), right[n].block(0, j, inner, WIDTH),
        out[n].block(i, j, ROWS_PER_TASK, WIDTH));
  };
  if (count * rows * inner * columns >= LEAST_FOR_THREADS && omp_get_max_threads() > 1) {
#pragma omp parallel for
    for (int64_t task = 0; task < count * down * across; task++) run(task);
  } else {  // even a team of one thread costs a microsecond
    for (int64_t task = 0; task < count * down * across; task++) run(task);
  }
  return AOTI_TORCH_SUCCESS;
}
