// The Python module. It includes no torch header and takes tensors as addresses, so one binary
// serves every version of torch. angaug/ops/native.py checks each tensor before passing it.
#include <pybind11/pybind11.h>

#include <type_traits>

#include "cpu/kernels.h"
#include "cuda/kernels.h"

namespace py = pybind11;
using namespace angaug;

namespace {

// Python passes a pointer as an integer, and anything else as itself.
template <class T>
using Passed = std::conditional_t<std::is_pointer_v<T>, uintptr_t, T>;

template <class Result, class... Parameters>
auto by_address(Result (*function)(Parameters...)) {
  return [function](Passed<Parameters>... arguments) {
    const py::gil_scoped_release unlocked;
    return function((Parameters)arguments...);
  };
}

template <class Struct, class... Fields>
void bind_struct(py::module_& module, const char* name) {
  py::class_<Struct>(module, name, py::module_local()).def(py::init([](Passed<Fields>... fields) {
    return Struct{(Fields)fields...};
  }));
}

void bind_cpu(py::module_& module) {
  // The instruction sets that this CPU runs, fastest first, and those that multiply in bfloat16.
  py::dict usable, narrow;
  const auto bind = [&](const char* name, const cpu::Kernels& kernels) -> py::object {
    return module.def_submodule(name)
        .def("draw", by_address(kernels.draw))
        .def("forward", by_address(kernels.forward))
        .def("finish", by_address(kernels.finish))
        .def("backward", by_address(kernels.backward));
  };
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef ANGAUG_WIDE_TARGET
  const bool avx512 = avx2, bfloat16 = avx2;
#else
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  // The instruction should double the products' rate on AMD's cores, but not on Intel's newer ones.
  const bool bfloat16 = avx512 && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#endif
  if (avx512) usable["avx512"] = bind("avx512", cpu::avx512::kernels);
  if (bfloat16) narrow["avx512"] = bind("avx512_bf16", cpu::avx512_bf16::kernels);
  if (avx2) usable["avx2"] = bind("avx2", cpu::avx2::kernels);
#endif
  usable["portable"] = bind("portable", cpu::portable::kernels);
  module.attr("cpu_kernels") = usable;
  module.attr("bfloat16_kernels") = narrow;
}

#ifdef ANGAUG_CUDA
void bind_cuda(py::module_ module) {
  bind_struct<cuda::Queue, int, void*>(module, "Queue");
  py::enum_<cuda::Precision>(module, "Precision", py::module_local())
      .value("float32", cuda::Precision::kFloat)
      .value("float16", cuda::Precision::kHalf)
      .value("bfloat16", cuda::Precision::kBfloat);
  bind_struct<cuda::Operands, cuda::Precision, void*, void*, int64_t>(module, "Operands");
  module.def("obstacle", cuda::obstacle)
      .def("draw", by_address(cuda::draw))
      .def("prepare", by_address(cuda::prepare))
      .def("pair_sums", by_address(cuda::pair_sums))
      .def("finish", by_address(cuda::finish))
      .def("logits", by_address(cuda::logits))
      .def("logit_terms", by_address(cuda::logit_terms))
      .def("pair_backward", by_address(cuda::pair_backward))
      .def("row_backward", by_address(cuda::row_backward))
      .def("class_backward", by_address(cuda::class_backward));
}
#endif

}  // namespace

#ifndef ANGAUG_CUDA_NOTE
#define ANGAUG_CUDA_NOTE ""
#endif

PYBIND11_MODULE(_native, module) {
  // The six doubles fill the batch's margin.
  bind_struct<Batch, int64_t, int64_t, int64_t, int64_t, int64_t, double, double, double, double,
              double, double, float*, float*, int64_t*, bool*, float*, float*, float*, Target*,
              Terms*>(module, "Batch");
  bind_struct<Upstream, float*, bool, int64_t, float>(module, "Upstream");
  bind_cpu(module);
#ifdef ANGAUG_CUDA
  bind_cuda(module.def_submodule("cuda"));
#endif
  module.attr("cuda_note") = ANGAUG_CUDA_NOTE;  // what the CUDA kernels were built for, or why not
}
