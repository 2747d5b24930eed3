// cuBLAS is reached through torch, which owns its handles and workspaces. The tensors that torch gets are
// bare views of memory, and so are invisible to autograd; and its `out` overloads ignore autocast.
#include "linear/cublas.h"

#include <torch/csrc/stable/ops.h>

namespace hycore {
namespace {

constexpr int kBlockScaledTokens = 16;  // under block scales, cuBLAS has kernels only for multiples of this
// Up to this depth FP8 sums stay in the tensor cores. That is about 10% faster, and the error that it adds is
// under a tenth of the quantisation's.
constexpr int kMostFastDepth = 8192;

Tensor view(const Gpu& gpu, const void* data, Type type, Shape shape, Shape strides) {
  return torch::stable::from_blob(const_cast<void*>(data), shape, strides,
                                  {torch::headeronly::DeviceType::CUDA, gpu.index}, dtype_of(type));
}

template <class... Arguments>
void call_torch(const char* name, const char* overload, const Arguments&... arguments) {
  StableIValue stack[] = {torch::stable::detail::from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name, overload, stack, TORCH_ABI_VERSION));
  torch::stable::detail::to<Tensor>(stack[0]);  // releases the result, which is the last argument again
}

// Runs the row kernel, and returns `height` rows for the product. Those past the last token are zeros.
Matrix prepare_tokens(Call& call, LinearParams& p, int height) {
  RowParams& rows = p.rows;
  if (!p.prepares_tokens()) return rows.in;
  Arena arena(call.scratch(p.token_bytes(height)));
  const Matrix tokens = p.take_tokens(arena, height);
  auto clear_spare = [&](void* data, int64_t row_bytes) {
    check_cuda(cudaMemsetAsync(static_cast<char*>(data) + rows.rows * row_bytes, 0,
                               (height - rows.rows) * row_bytes, call.gpu().stream),
               "padding the tokens");
  };
  prepare_rows(rows, {}, call.gpu());
  if (height > rows.rows) {
    clear_spare(tokens.data, tokens.stride);
    clear_spare(rows.fp8.scales, rows.fp8.groups(rows.columns) * sizeof(float));
  }
  return tokens;
}

// cuBLAS takes one scale for each matrix, or else for each a dense row of them for every group of the depth.
std::pair<Tensor, Tensor> scales_of(const LinearParams& p, int height, const Gpu& gpu) {
  const Quantized& fp8 = p.rows.fp8;
  const int groups = p.block_scaled ? p.rows.columns / kScaleBlock : 1;
  auto dense = [&](const float* data, int length, int64_t per_group, int64_t per_item) {
    const Tensor scales =
        torch::stable::contiguous(view(gpu, data, Type::kFP32, {groups, length}, {per_group, per_item}));
    return reinterpret_cast<uintptr_t>(scales.data_ptr()) % 16 ? torch::stable::clone(scales) : scales;
  };
  if (fp8.given_scale && !p.scale_per_channel)
    return {dense(fp8.scales, 1, 1, 1), dense(p.weight_scale, 1, 1, 1)};
  const Tensor of_tokens =
      dense(fp8.scales, height, fp8.groups(p.rows.columns) == groups, fp8.groups(p.rows.columns));
  return {torch::stable::transpose(of_tokens, 0, 1),
          dense(p.weight_scale, p.channels, p.channels, p.scale_per_channel)};
}

}  // namespace

Tensor linear_in_cublas(Call& call, LinearParams p, Dtype out_dtype) {
  const Gpu& gpu = call.gpu();
  const int tokens = p.rows.rows, depth = p.rows.columns;
  const int height = p.block_scaled ? round_up(tokens, kBlockScaledTokens) : tokens;
  Tensor out = call.empty({height, p.channels}, out_dtype);
  const Matrix prepared = prepare_tokens(call, p, height);
  const Tensor x = view(gpu, prepared.data, prepared.type, {height, depth}, {prepared.stride, 1}),
               weight = view(gpu, p.weight.data, p.weight.type, {depth, p.channels}, {1, p.weight.stride});
  if (p.weight.type == Type::kFP8) {
    const auto [x_scale, weight_scale] = scales_of(p, height, gpu);
    call_torch("aten::_scaled_mm", "out", x, weight, x_scale, weight_scale, std::nullopt, std::nullopt,
               std::optional(out_dtype), !p.block_scaled && depth <= kMostFastDepth, out);
  } else if (out_dtype == Dtype::Float) {
    call_torch("aten::mm", "dtype_out", x, weight, out_dtype, out);
  } else {
    call_torch("aten::mm", "out", x, weight, out);
  }
  call.history().disown();
  return height > tokens ? torch::stable::narrow(out, 0, 0, tokens) : out;
}

}  // namespace hycore
