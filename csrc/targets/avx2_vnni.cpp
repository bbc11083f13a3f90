#include "simd/avx2.h"
#include "kernels/all.h"

namespace snugfit {
extern const Kernels avx2_vnni = kAll;
}
