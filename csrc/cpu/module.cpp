// The Python module. Each instruction set gets a shared library of its own, so that the linker
// cannot hand one build's copy of an inline function to another.
#include "casters.h"
#include "isas.h"
#include "layer.h"
#include "parallel.h"

namespace fastppo {
namespace {

void use_threads(uintptr_t parallel_for, uintptr_t count) {
  torch_threads.parallel_for = reinterpret_cast<decltype(torch_threads.parallel_for)>(parallel_for);
  torch_threads.count = reinterpret_cast<decltype(torch_threads.count)>(count);
}

}  // namespace

PYBIND11_MODULE(FASTPPO_MODULE, m) {
  learn_dtypes();
  m.def("supported_isas", supported_isas);
  m.def("use_threads", use_threads);
#define KERNEL(name) m.def(#name, name, py::call_guard<py::gil_scoped_release>())
  KERNEL(logprobs);
  KERNEL(logprobs_backward);
  KERNEL(kl_exact);
  KERNEL(kl_exact_backward);
  KERNEL(sample);
  KERNEL(kl_estimate);
  KERNEL(gae);
  KERNEL(moments);
  KERNEL(whiten);
  KERNEL(advantages);
  KERNEL(value_loss);
  KERNEL(policy_loss);
  KERNEL(linear);
  KERNEL(lora_gradient);
  KERNEL(grouped_linear);
  KERNEL(grouped_gradient);
  KERNEL(choose_experts);
  KERNEL(mix_experts);
  KERNEL(attention);
  KERNEL(attention_backward);
  KERNEL(paged_attention);
  KERNEL(norm);
  KERNEL(norm_backward);
  KERNEL(activation);
  KERNEL(activation_backward);
  // Not under the kernels' own names: Python's profiler would take one for the other.
  const py::call_guard<py::gil_scoped_release> released;
  py::class_<Layer>(m, "Layer", py::module_local())
      .def(py::init<int64_t, int64_t, bool>())
      .def("then_norm", &Layer::norm)
      .def("then_activation", &Layer::activation)
      .def("then_linear", &Layer::linear)
      .def("then_attention", &Layer::attention)
      .def("then_add", &Layer::add)
      .def("then_choose_experts", &Layer::choose_experts)
      .def("then_grouped_linear", &Layer::grouped_linear)
      .def("then_mix_experts", &Layer::mix_experts)
      .def("record_bytes", &Layer::record_bytes)
      .def("use_cache", &Layer::use_cache)
      .def("layer_forward", &Layer::forward, released)
      .def("layer_backward", &Layer::backward, released);
  m.def("decode_layers", &Layer::append, released);
}

}  // namespace fastppo
