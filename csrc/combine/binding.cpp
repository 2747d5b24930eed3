#include "combine/combine.h"
#include "common/operator.h"

namespace hycore {
namespace {

std::tuple<Tensor> binding(Call& call, const Tensor& rows_, const Tensor& weights_, const Tensor& inverse_) {
  auto rows = call("expert_rows", rows_).activations().shaped({kAny, kAny}).aligned_rows();
  auto inverse = call("plan.inverse", inverse_).of({Dtype::Int}).shaped({kAny, kAny}).contiguous();
  auto weights = call("weights", weights_).floats().shaped(inverse.shape()).dense_rows();
  const int64_t tokens = inverse.size(0), columns = rows.size(1);
  require(rows.size(0) <= INT32_MAX && columns <= (1 << 24), "expert_rows is too large: ", rows.shape());
  require(inverse.numel() <= INT32_MAX && tokens <= INT32_MAX,
          "plan.inverse is too large: ", inverse.shape());
  if (!call.launches()) return {};
  require(columns % 8 == 0, "expert_rows must have a width that is a multiple of 8, got ", columns);

  Tensor out = call.empty({tokens, columns}, rows.dtype());
  const CombineParams params{
      .rows = rows.matrix(),
      .row_count = int(rows.size(0)),
      .columns = int(columns),
      .tokens = int(tokens),
      .top_k = int(inverse.size(1)),
      .inverse = inverse.data<int>(),
      .weights = weights.matrix(),
      .out = {out.data_ptr(), columns, rows.type()},
  };
  if (tokens > 0 && columns > 0) combine(params, call.gpu());
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hycore, library) {
  Operator<binding>::define(library, "combine", "(Tensor expert_rows, Tensor weights, Tensor inverse)",
                            "Tensor");
}

}  // namespace hycore
