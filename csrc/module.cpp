// The Python module. It includes no torch header and takes tensors as addresses, so one binary
// serves every version of torch. angaug/ops/native.py checks each tensor before passing it.
#include <pybind11/pybind11.h>

#include "cpu/kernels.h"

namespace py = pybind11;
using namespace angaug;

namespace {

using Address = uintptr_t;
using Unlocked = py::call_guard<py::gil_scoped_release>;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

void bind_arguments(py::module_& module) {
  py::class_<Batch>(module, "Batch", py::module_local())
      .def(py::init([](int64_t rows, int64_t count, int64_t classes, int64_t width, int64_t stride,
                       double scale, double m1, double m2, double m3, Address embeddings,
                       Address weight, Address labels, Address augment, Address draws,
                       Address products, Address inverse_norms, Address targets, Address terms) {
        return Batch{rows, count, classes, width, stride, {scale, m1, m2, m3},
                     at<float>(embeddings), at<float>(weight), at<int64_t>(labels),
                     at<bool>(augment), at<float>(draws), at<float>(products),
                     at<float>(inverse_norms), at<Target>(targets), at<Terms>(terms)};
      }));
  py::class_<Upstream>(module, "Upstream", py::module_local())
      .def(py::init([](Address values, bool logits, int64_t step, float factor) {
        return Upstream{at<float>(values), logits, step, factor};
      }));
}

void bind_cpu(py::module_& module) {
  using cpu::Kernels;
  py::class_<Kernels>(module, "CpuKernels", py::module_local())
      .def("normals",
           [](const Kernels& self, int64_t seed, int64_t count, int64_t width, Address out,
              int parts) { self.normals(uint64_t(seed), count, width, at<float>(out), parts); },
           Unlocked())
      .def("forward",
           [](const Kernels& self, const Batch& batch, Address sums, Address logits, int parts) {
             self.forward(batch, at<Sums>(sums), at<float>(logits), parts);
           },
           Unlocked())
      .def("finish",
           [](const Kernels& self, const Batch& batch, Address sums, int64_t ranges, Address losses,
              int parts) { self.finish(batch, at<Sums>(sums), ranges, at<float>(losses), parts); },
           Unlocked())
      .def("backward",
           [](const Kernels& self, const Batch& batch, const Upstream& upstream,
              Address d_embeddings, Address d_weight, int parts) {
             self.backward(batch, upstream, at<float>(d_embeddings), at<float>(d_weight), parts);
           },
           Unlocked());

  // The instruction sets that this CPU runs, fastest first.
  py::dict usable;
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef ANGAUG_WIDE_TARGET
  const bool avx512 = avx2;
#else
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
  if (avx512) usable["avx512"] = cpu::avx512::kernels;
  if (avx2) usable["avx2"] = cpu::avx2::kernels;
#endif
  usable["portable"] = cpu::portable::kernels;
  module.attr("cpu_kernels") = usable;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  bind_arguments(module);
  bind_cpu(module);
}
