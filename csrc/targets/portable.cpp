#include "simd/portable.h"
#include "kernels/all.h"

namespace snugfit {
extern const Kernels portable = kAll;
}
