// Query rows as operands of the tensor cores. Four lanes share a row: each has four channels of every 16.
#pragma once

#include "common/mma.cuh"

namespace hycore::attention {

// What a cache is multiplied in. FP16 holds FP8 exactly.
template <class Cache>
using MathFor = std::conditional_t<std::is_same_v<Cache, fp8>, fp16, Cache>;

// Converts a row from its stored type, and returns the factor that it has lost. Each word of `slices` has a
// pair of channels, in its low half if they are FP8.
template <class Math, int kSlices>
__device__ float convert_query(uint2 (&slices)[kSlices], Type type) {
  if (type == Type::kFP8) {
    auto converted = [](uint16_t pair) {
      const float2 x = unpack<fp16>(widen(pair));
      return std::is_same_v<Math, fp16> ? widen(pair) : pack<Math>(x.x, x.y);
    };
#pragma unroll
    for (uint2& q : slices) q = {converted(q.x), converted(q.y)};
  } else if (std::is_same_v<Math, fp16> && type == Type::kBF16) {  // a power of two brings it within range
    float x[4 * kSlices];
#pragma unroll
    for (int i = 0; i < kSlices; ++i) unpack<bf16>(slices[i], x + 4 * i);
    const int exponent = min(max(__float_as_int(max_across<4>(largest_magnitude(x))) >> 23, 32), 240) - 14;
    const float up = __int_as_float((254 - exponent) << 23);
#pragma unroll
    for (int i = 0; i < kSlices; ++i)
      slices[i] = {pack<Math>(x[4 * i] * up, x[4 * i + 1] * up),
                   pack<Math>(x[4 * i + 2] * up, x[4 * i + 3] * up)};
    return __int_as_float(exponent << 23);
  }
  return 1.f;
}

}  // namespace hycore::attention
