#include "common/operator.h"
#include "paged_attention/paged_attention.h"

namespace hycore {
namespace {

// `scale` has one value for all `heads`, or for each, or for each KV head; or else it is [tokens, heads].
HeadScale describe(Argument scale, const Argument& scaled, int64_t heads, int64_t kv_heads) {
  if (!scale.of({Dtype::Float})) return {};
  require(scaled.type() == Type::kFP8, scale.name(), " is for FP8, but ", scaled.name(), " is ",
          name_of(scaled.dtype()));
  if (scaled.dim() == 3 && scale.dim() == 2) {
    scale.shaped({scaled.size(0), heads});
    return {scale.data<float>(), scale.stride(0), scale.stride(1), 1};
  }
  scale.shaped_as_one_of({{}, {1}, {kv_heads}, {heads}});
  return {scale.data<float>(), 0, scale.dim() ? scale.stride(0) : 0, int(heads / scale.numel())};
}

// Boxes of some heads of a run of keys.
CUtensorMap run_map(const Argument& cache, int heads) {
  const int64_t tile = std::min<int64_t>(kSwizzleBytes / size_of(cache.type()), cache.size(3));
  const int tiles = cache.size(3) / tile;
  auto axis = [&](int i, int box) { return Axis{cache.size(i), cache.stride(i), box}; };
  return tile_map(cache.data(), cache.type(), tile,
                  {axis(1, kRunKeys), {tiles, tile, tiles}, axis(2, heads), axis(0, 1)});
}

std::tuple<Tensor> binding(Call& call, const Tensor& q_, const Tensor& k_, const Tensor& v_,
                           const Tensor& table_, const Tensor& seq_lens_, const Tensor& offsets_,
                           const MaybeTensor& q_scale, const MaybeTensor& k_scale, const MaybeTensor& v_scale,
                           const std::optional<Dtype>& out_dtype, bool fast_scores) {
  auto q = call("q", q_).shaped({kAny, kAny, kAny});
  auto k = call("k_cache", k_).shaped({kAny, kAny, kAny, kAny});
  // The 16-bit type of the call is that of the query, or else of the cache, or else the one asked for.
  const bool fp8_q = q.dtype() == kFP8, fp8_cache = k.type() == Type::kFP8;
  const Dtype dtype = !fp8_q       ? q.activations().dtype()
                      : !fp8_cache ? k.activations().dtype()
                                   : out_dtype.value_or(Dtype::BFloat16);
  require(out_dtype.value_or(dtype) == dtype, "out_dtype must be ", name_of(dtype), ", like the inputs, got ",
          name_of(out_dtype.value_or(dtype)));
  require(dtype == Dtype::BFloat16 || dtype == Dtype::Half ||
              (!call.launches() && (dtype == Dtype::Float || dtype == Dtype::Double)),
          "out_dtype must be bfloat16 or float16, got ", name_of(dtype));
  k.of({dtype, kFP8, Dtype::Byte});
  auto v = call("v_cache", v_).of({k.dtype()}).shaped(k.shape());

  const int64_t tokens = q.size(0), heads = q.size(1), kv_heads = k.size(2), head_dim = k.size(3);
  require(k.numel() > 0 && k.size(0) * k.size(1) <= INT32_MAX,
          "k_cache must be non-empty, with under 2^31 slots, got shape ", k.shape());
  require(heads > 0 && heads % kv_heads == 0 && q.size(2) == head_dim, "q must have a multiple of ", kv_heads,
          " heads of ", head_dim, " channels, to match k_cache; got shape ", q.shape());
  auto table = call("page_table", table_).integers().shaped({kAny, kAny}).dense_rows();
  const int64_t requests = table.size(0), max_length = table.size(1) * k.size(1);
  auto seq_lens = call("seq_lens", seq_lens_).integers().shaped({requests});
  auto offsets = call("query_offsets", offsets_).integers().shaped({requests + 1});
  require(max_length <= (1 << 30) && requests <= (1 << 30),
          "page_table must have at most 2^30 rows, each for at most 2^30 tokens, got shape ", table.shape());
  require(tokens * heads <= (1 << 30), "q must hold at most 2^30 heads in all, got shape ", q.shape());

  AttentionParams p{
      .tokens = int(tokens),
      .requests = int(requests),
      .kv_heads = int(kv_heads),
      .head_dim = int(head_dim),
      .group = int(heads / kv_heads),
      .q = q.matrix(),
      .q_head = q.stride(1),
      .q_scale = describe(call("q_scale", q_scale), q, heads, kv_heads),
      .k_scale = describe(call("k_scale", k_scale), k, kv_heads, kv_heads),
      .v_scale = describe(call("v_scale", v_scale), v, kv_heads, kv_heads),
      .k = k.data(),
      .v = v.data(),
      .cache_type = k.type(),
      .page_bytes = k.stride(0) * size_of(k.type()),
      .token_bytes = k.stride(1) * size_of(k.type()),
      .head_bytes = k.stride(2) * size_of(k.type()),
      .pages = int(k.size(0)),
      .page_size = int(k.size(1)),
      .whole_runs = k.size(1) % kRunKeys == 0,
      .page_table = table.indices(),
      .table_stride = table.stride(0),
      .max_length = int(max_length),
      .seq_lens = seq_lens.indices(),
      .query_offsets = offsets.indices(),
      .fp8_scores = fast_scores && fp8_q && fp8_cache,
  };
  if (!call.launches()) return {};
  require(head_dim == 64 || head_dim == 128, "k_cache must have a head size of 64 or 128, got ", head_dim);
  for (Argument* rows : {&q, &k, &v}) rows->aligned_rows();
  for (int axis = 0; axis < 3; ++axis)
    require(k.stride(axis) == v.stride(axis), "v_cache must have the strides of k_cache");

  Tensor out = call.empty(q.shape(), dtype);
  if (tokens == 0) return out;
  p.out = {out.data_ptr(), heads * head_dim, dtype == Dtype::Half ? Type::kFP16 : Type::kBF16};
  if (attention::suits_tiles(p, call.gpu())) {
    attention::attend_in_tiles(p, call.scratch(attention::tiles_scratch_bytes(p, call.gpu())), call.gpu());
    return out;
  }
  p.settled = call.settled(table, seq_lens, offsets, call("k_scale", k_scale), call("v_scale", v_scale));
  const bool in_clusters = attention::suits_clusters(p, call.gpu());
  if (!in_clusters) p.run_heads = attention::heads_in_a_share(p, call.gpu());
  if (p.whole_runs) p.maps[0] = run_map(k, p.run_heads), p.maps[1] = run_map(v, p.run_heads);
  if (in_clusters) {
    attention::attend_in_clusters(p, call.gpu());
  } else {
    attention::attend_in_shares(p, call.scratch(attention::shares_scratch_bytes(p, call.gpu())), call.gpu());
  }
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hycore, library) {
  Operator<binding>::define(
      library, "paged_attention",
      "(Tensor q, Tensor k_cache, Tensor v_cache, Tensor page_table, Tensor seq_lens, Tensor query_offsets, "
      "Tensor? q_scale, Tensor? k_scale, Tensor? v_scale, ScalarType? out_dtype, bool fast_scores)",
      "Tensor");
}

}  // namespace hycore
