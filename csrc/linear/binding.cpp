#include "rows/binding.h"

#include "linear/cublas.h"

namespace hycore {
namespace {

std::tuple<Tensor, Tensor> binding(Call& call, const Tensor& x, const MaybeTensor& residual,
                                   const MaybeTensor& gain, double eps, bool gated, const Tensor& weight_,
                                   const MaybeTensor& weight_scale, const MaybeTensor& input_scale,
                                   const std::optional<Dtype>& out_dtype) {
  RowInputs in(call, x, residual, "norm.weight", gain, eps, gated);
  const int64_t depth = in.params.columns, blocks = ceil_div(depth, kScaleBlock);
  auto weight = call("weight", weight_).of({in.x.dtype(), kFP8}).shaped({kAny, depth});
  const int64_t channels = weight.size(0);
  require(channels > 0 && channels <= (1 << 30), "weight must have 1 to 2^30 rows, got shape ",
          weight.shape());

  const bool fp8 = weight.dtype() == kFP8;
  require(bool(weight_scale) == fp8, "weight_scale", fp8 ? " is needed, because" : " is for FP8, but",
          " weight is ", name_of(weight.dtype()));
  require(fp8 || !input_scale, "input_scale is for FP8, but weight is ", name_of(weight.dtype()));
  auto scale = call("weight_scale", weight_scale).of({Dtype::Float}).contiguous();
  scale.shaped_as_one_of({{}, {1}, {channels}, {channels, 1}, {1, channels}, {blocks, channels}});
  auto given_scale = call("input_scale", input_scale).one_scale();
  in.params.fp8.given_scale = given_scale.data<float>();
  in.params.settled = call.settled(in.gain, weight, scale, given_scale);
  const Dtype dtype = out_dtype.value_or(in.x.dtype());
  require(dtype == in.x.dtype() || (dtype == Dtype::Float && !fp8),
          "out_dtype must be that of x, or float32 unless the weight is FP8; got ", name_of(dtype));
  if (!call.launches()) return {};

  const bool block_scaled = scale.numel() > channels;
  require(!fp8 || (channels % 16 == 0 && depth % (block_scaled ? kScaleBlock : 16) == 0),
          "weight in FP8 must have sizes that are multiples of 16, and whole blocks of scales; got shape ",
          weight.shape());
  require(!fp8 || weight.stride(0) >= depth, "weight in FP8 must have rows that do not overlap");
  if (!in.kernel_takes()) {
    call.decline();
    return {};
  }
  in.require_kernel(), weight.aligned_rows();

  Tensor total = in.allocate_total(call);
  LinearParams p{
      .rows = in.params,
      .weight = weight.matrix(),
      .channels = int(channels),
      .weight_scale = scale.data<float>(),
      .scale_per_channel = scale.numel() > 1,
      .block_scaled = block_scaled,
  };
  if (p.rows.rows > 0 && !linear_takes(p)) return {linear_in_cublas(call, p, dtype), std::move(total)};

  Tensor out = call.empty({p.rows.rows, channels}, dtype);
  if (p.rows.rows > 0) {
    p.out = {out.data_ptr(), channels, dtype == Dtype::Float ? Type::kFP32 : in.x.type()};
    const size_t scratch = linear_scratch_bytes(p, call.gpu());
    // Without a norm, this is the end of a block of layers. What follows has a norm and weights to fetch.
    p.releases_early = !scratch && !gain && p.rows.settled && call.history().release_early();
    linear(p, call.scratch(scratch), call.gpu());
  }
  return {std::move(out), std::move(total)};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hycore, library) {
  Operator<binding>::define(
      library, "linear",
      "(Tensor x, Tensor? residual, Tensor? gain, float eps, bool swiglu, Tensor weight, "
      "Tensor? weight_scale, Tensor? input_scale, ScalarType? out_dtype)",
      "(Tensor, Tensor)");
}

}  // namespace hycore
