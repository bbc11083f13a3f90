#include "simd/neon.h"
#include "kernels/all.h"

namespace snugfit {
extern const Kernels neon = kAll;
}
