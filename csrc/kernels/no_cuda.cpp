#include "kernels/device.h"

namespace instep {

const char* cuda_kernels_status() {
  return INSTEP_NO_CUDA_BECAUSE;
}

bool has_kernels_for(int) {
  return false;
}

bool launch(const PackJob&, void*) {
  return false;
}

}  // namespace instep
