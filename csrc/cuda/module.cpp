// The Python module. fastppo/backends/cuda.py supplies the stream and the scratch memory.
#include "../cpu/casters.h"
#include "kernels.h"

namespace fastppo::gpu {

PYBIND11_MODULE(_cuda, m) {
  learn_dtypes();
  m.attr("MAX_PARTS") = kMaxParts;
  m.attr("MAX_LORAS") = kMaxLoras;
  m.def("linear_scratch", linear_scratch);
  // A launch blocks while the stream's queue is full.
#define KERNEL(name) m.def(#name, name, py::call_guard<py::gil_scoped_release>())
  KERNEL(probe);
  KERNEL(logprobs);
  KERNEL(logprobs_backward);
  KERNEL(kl_estimate);
  KERNEL(gae);
  KERNEL(moments);
  KERNEL(whiten);
  KERNEL(advantages);
  KERNEL(linear);
  KERNEL(attend_to_pages);
}

}  // namespace fastppo::gpu
