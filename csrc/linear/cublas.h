#pragma once

#include "common/operator.h"
#include "linear/linear.h"

namespace hycore {

// The product for many tokens: the row kernel, if there is anything for it to do, and then cuBLAS.
Tensor linear_in_cublas(Call& call, LinearParams params, Dtype out_dtype);

}  // namespace hycore
